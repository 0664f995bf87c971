"""Provider `ssh`: hosts that the user owns, through their own SSH config and host keys."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ..core.model import Instance, Offer, Status
from ..errors import NoOffers, UsageError
from ..settings import Settings
from ..text import one_line
from ..values import gpu_matches
from .base import Finding, OwnedProvider, Route, Workload
from .traits import MachineTraits, Tenancy

# No terminal and no prompts. Nothing is forwarded, since a rented machine is untrusted.
SSH = (
    *("ssh", "-T", "-x", "-a"),
    *("-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "ClearAllForwardings=yes"),
    *("-o", "ServerAliveInterval=10", "-o", "RemoteCommand=none"),
)
_PYTHON_CHECK = "import sys; sys.exit(sys.version_info < (3, 9) and 'its Python is older than 3.9')"
_DESTINATION = re.compile(r"((?:\w[\w.@-]*@)?)(?:\[([0-9a-fA-F:]+)\]|(\w[\w.-]*))(?::(\d{1,5}))?")


def ssh_arguments(destination: str) -> list[str]:
    found = _DESTINATION.fullmatch(destination)
    if not found:
        raise UsageError(f"{destination!r} in `hosts` is not of the form [user@]host[:port].")
    port = ["-p", found[4]] if found[4] else []
    return [*port, found[1] + (found[2] or found[3])]


def path_option(path: Path) -> str:
    """A path as the value of an `-o` option, where ssh splits at spaces and expands `%` and `${`.

    ssh has no escape for `${`, but does not expand a variable's value again. So that `$` comes from
    a variable, and the command must run in `ssh_environment`.
    """
    escaped = re.sub(r'["\\]', r"\\\g<0>", path.as_posix()).replace("%", "%%")
    return '"' + escaped.replace("${", "${REMOTEGPU_DOLLAR}{") + '"'


def ssh_environment() -> dict[str, str]:
    return {**os.environ, "REMOTEGPU_DOLLAR": "$"}


class SharedLogin:
    """`options` make short ssh commands share one connection, for as long as this object lives.

    They are empty where the user's config shares connections already, and on Windows, which cannot.
    """

    def __init__(self, destination: list[str]) -> None:
        self.options: list[str] = []
        config = subprocess.run([*SSH, "-G", *destination], input=b"", capture_output=True)
        if sys.platform == "win32" or re.search(rb"(?m)^controlpath ", config.stdout):
            return
        with contextlib.suppress(OSError):
            # Not under TMPDIR, which may be too long for a socket's path.
            socket = Path(tempfile.mkdtemp(prefix="remotegpu-ssh-", dir="/tmp"), "socket")
            self.options = ["-S", str(socket), "-oControlMaster=auto", "-oControlPersist=60"]
            # Commands wait on a frozen connection until it is given up.
            self.options.append("-oServerAliveCountMax=1")
            weakref.finalize(self, _close_login, socket, destination)


def _close_login(socket: Path, destination: list[str]) -> None:
    if socket.exists():
        command = ["ssh", "-S", str(socket), "-O", "exit", *destination]
        subprocess.run(command, input=b"", capture_output=True)
    shutil.rmtree(socket.parent, ignore_errors=True)


def _gpus_of(offer: Offer) -> list[str]:
    command = [*SSH, *ssh_arguments(offer.host), "nvidia-smi -L"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(command, input=b"", capture_output=True, timeout=30).stdout
        names = re.findall(r"(?m)^GPU \d+: (.{1,60}) \(UUID", listing.decode(errors="replace"))
        return sorted(set(map(one_line, names)))
    return []


def _failure_of(route: Route) -> str:
    try:
        done = subprocess.run(route.command, input=b"", capture_output=True, timeout=30)
    except subprocess.TimeoutExpired:
        return "no answer in 30 s"
    return (done.stderr.decode(errors="replace").strip() or "failed") if done.returncode else ""


class SshProvider(OwnedProvider):
    name = "ssh"
    traits = MachineTraits(
        tenancy=Tenancy.OWNED, typical_boot=30.0, worker_per_gpu=True, keeps=True
    )

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.traits = replace(
            self.traits,
            usual_machines=len(set(settings.hosts)),
            login_patience=min(settings.boot_timeout, 30.0),
        )

    def check_access(self) -> None:
        self.offers()
        if not shutil.which("ssh"):
            raise UsageError("Provider ssh needs the OpenSSH client. Install it.")

    def diagnose(self) -> Iterator[Finding]:
        """Logs in to each host, as a run would."""
        for host in dict.fromkeys(self.settings.hosts):
            (route,) = self.connect(Instance(host, "", Status.RUNNING, host), _PYTHON_CHECK, None)
            if trouble := _failure_of(route):
                advice = f"{trouble}. Make `ssh {host} python3 -V` work without a question"
                yield Finding(host, "problem", advice)
            else:
                yield Finding(host, "ok", "can be reached")

    def offers(self) -> list[Offer]:
        if not self.settings.hosts:
            raise UsageError("Provider ssh needs hosts: --remote-gpu-hosts=gpu1,me@gpu2:2222")
        for host in self.settings.hosts:
            ssh_arguments(host)
        return [Offer(host, host, "") for host in dict.fromkeys(self.settings.hosts)]

    def offers_for(self, settings: Settings, workload: Workload) -> list[Offer]:
        """For a matrix, each host is asked for its GPUs. A marker is checked by the agent."""
        offers = self.offers()
        if not settings.matrix:
            return offers
        with ThreadPoolExecutor(16) as pool:
            gpus = dict(zip(offers, pool.map(_gpus_of, offers), strict=True))
        fitting = [
            replace(offer, gpu=names[0])
            for offer, names in gpus.items()
            if names and all(gpu_matches(settings.type[0], name) for name in names)
        ]
        if not fitting:
            found = (
                f"{o.host} has {' and '.join(n) or 'none, or did not answer'}"
                for o, n in gpus.items()
            )
            raise NoOffers(f"no host has only that model: {one_line('; '.join(found))}")
        return fitting

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Route]:
        wanted = self.settings.python or ""
        python = wanted.removeprefix("~/") if "/" in wanted else "python3"
        remote = shlex.join([python, "-I", "-c", source])
        command = [*SSH, *ssh_arguments(instance.detail), remote]
        return [Route(command, f"~/.cache/remotegpu/{instance.id}")]
