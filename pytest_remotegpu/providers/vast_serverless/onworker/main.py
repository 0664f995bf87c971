"""A worker's main program: installs Vast's SDK, and runs its Worker in front of the host."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import importlib.metadata
import importlib.util
import ipaddress
import logging
import os
import site
import subprocess
import sys
import threading
import time
import traceback
import urllib.request
from collections.abc import AsyncIterator
from typing import Any

from .cleaning import Cleaner, adopt_orphans
from .host import Host

# Pinned, because the host reads the Worker's table of sessions.
_SDK_VERSION = "1.9.1"
# The capacity that a worker declares to the autoscaler: one session of the default `session-cost`.
_CAPACITY = 100


def _load_sdk(folder: str) -> None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        installed = importlib.metadata.version("vastai") == _SDK_VERSION
        if installed and importlib.util.find_spec("distutils"):
            return
    # In a folder of its own, since it pins packages that the tests may use.
    if not os.path.exists(folder):
        # The SDK imports distutils, which only setuptools has from Python 3.12.
        install = [sys.executable, "-m", "pip", "install", "-qU", "--target", folder + ".draft"]
        subprocess.run([*install, f"vastai=={_SDK_VERSION}", "setuptools"], check=True)
        os.replace(folder + ".draft", folder)
    sys.path.insert(0, folder)
    site.addsitedir(folder)


def _fetch_certificate(api: str) -> None:
    """The Worker reads it from these two paths."""
    x509, hashes, formats, rsa = (
        importlib.import_module("cryptography." + name)
        for name in (
            "x509",
            "hazmat.primitives.hashes",
            "hazmat.primitives.serialization",
            "hazmat.primitives.asymmetric.rsa",
        )
    )
    key, pem = rsa.generate_private_key(65537, 2048), formats.Encoding.PEM
    # Vast puts the instance's own address in the certificate.
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("0.0.0.0"))])
    signing = x509.CertificateSigningRequestBuilder().add_extension(address, False)
    signing = signing.subject_name(x509.Name.from_rfc4514_string("CN=pyworker.vast.ai,ST=CA,C=US"))
    request = urllib.request.Request(
        f"{api}/api/v0/sign_cert/?instance_id={os.environ['CONTAINER_ID']}",
        signing.sign(key, hashes.SHA256()).public_bytes(pem),
        {"Content-Type": "application/octet-stream", "User-Agent": "pytest-remotegpu"},
    )
    with urllib.request.urlopen(request, timeout=30) as answer:
        certificate = answer.read()
    private = key.private_bytes(pem, formats.PrivateFormat.PKCS8, formats.NoEncryption())
    for path, content in (("/etc/instance.crt", certificate), ("/etc/instance.key", private)):
        with open(path, "wb") as file:
            file.write(content)


def _serve(config: dict[str, Any], cleaner: Cleaner) -> None:
    adopt_orphans()
    _load_sdk(os.path.abspath("sdk"))
    _fetch_certificate(config["api"])
    vastai, web = importlib.import_module("vastai"), importlib.import_module("aiohttp.web")
    host = Host(config["token_hash"], cleaner)

    @contextlib.asynccontextmanager
    async def working_gpu() -> AsyncIterator[None]:
        """Fails on a broken GPU, or the router would send every replacement here again."""
        command = [sys.executable, "-I", "-c", config["probe"], "first"]
        probe = subprocess.run(command, capture_output=True)
        if probe.returncode:
            raise RuntimeError(probe.stderr.decode(errors="replace")[-300:])
        yield

    async def manage(request: Any) -> Any:
        """For `ps` and `reap`, which have no grant, since asking for one starts workers."""
        path, message = "/" + request.match_info["action"], await request.json()
        status, reply = await asyncio.to_thread(host.answer, path, message)
        return web.json_response(reply, status=status)

    def handler(route: str, **options: Any) -> Any:
        return vastai.HandlerConfig(
            route, allow_parallel_requests=True, max_queue_time=None, **options
        )

    # With a stored result, the Worker skips its benchmark. Only sessions count as load.
    with open(".has_benchmark", "w") as file:
        file.write(str(_CAPACITY))
    benchmark = vastai.BenchmarkConfig(dataset=[{"x": 1}], runs=1, concurrency=1)
    routes = [handler(each, workload_calculator=lambda _: 0.01) for each in ("/start", "/tunnel")]
    worker = vastai.Worker(
        vastai.WorkerConfig(
            model_server_url="http://127.0.0.1",
            model_server_port=host.listen(),
            max_sessions=1,
            handlers=[handler("/ready", benchmark_config=benchmark), *routes],
            lifecycle=working_gpu(),
        )
    )
    worker.routes.append(web.post("/remotegpu/{action:sessions|end}", manage))
    logging.getLogger().setLevel(logging.WARNING)
    host.backend = worker.backend
    threading.Thread(target=host.watch, daemon=True).start()
    worker.run()


def main(config: dict[str, Any]) -> None:
    with contextlib.suppress(OSError), open("/proc/1/environ", errors="replace") as file:
        for name, _, value in (entry.partition("=") for entry in file.read().split("\0")):
            if name:
                os.environ.setdefault(name, value)
    os.environ.setdefault("REPORT_ADDR", config["router"])
    os.environ.setdefault("WORKER_PORT", str(config["port"]))
    os.environ["USE_SSL"] = "true"
    folder = os.path.expanduser("~/remotegpu-worker")
    temporary = os.environ.get("TMPDIR")
    cleaner = Cleaner(folder, [temporary] if temporary else ["/tmp", "/var/tmp", "/dev/shm"])
    os.chdir(folder)
    adopt_orphans()
    # The Worker is a child, so that its session is cleaned away even if it is killed.
    while True:
        cleaner.clean()
        if not (child := os.fork()):
            try:
                _serve(config, cleaner)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        os.waitpid(child, 0)
        cleaner.clean()
        time.sleep(2)
