"""Real test suites, from their source distributions."""

import subprocess
import sys
import tarfile
from typing import NamedTuple

import requests

from pytest_remotegpu.settings import tomllib


class Suite(NamedTuple):
    version: str
    # What its tests need. A suite without this also runs on machines that must find that out.
    needs: str = ""
    # As its own instructions give them, less the tests that reach for the network.
    args: tuple[str, ...] = ()


SUITES = {
    "toolz": Suite("1.2.0"),
    "click": Suite("8.5.1"),
    "more-itertools": Suite("11.2.1"),
    "attrs": Suite("26.1.0", "cloudpickle hypothesis pympler"),
    "flask": Suite("3.1.3", "asgiref greenlet python-dotenv"),
    "jinja2": Suite("3.1.6", "trio"),
    "pluggy": Suite("1.7.0", "coverage pytest-benchmark"),
    "structlog": Suite("26.1.0", "pytest-asyncio pytest-randomly simplejson time-machine"),
    "sqlalchemy": Suite("2.1.10", "greenlet", ("test/base",)),
    "networkx": Suite(
        "3.6.1",
        "matplotlib numpy pandas scipy",
        ("--doctest-modules", "--ignore-glob=*/tests/*", "--pyargs", "networkx"),
    ),
    "anyio": Suite(
        "4.16.0",
        "blockbuster hypothesis psutil pytest-mock pytest-timeout trio trustme truststore uvloop",
        # The tests of sockets look up names, which can reach a name server.
        ("-m", "not network", "--ignore=tests/test_sockets.py"),
    ),
    "pytest": Suite(
        "9.2.0",
        "argcomplete attrs coverage hypothesis mock numpy pexpect pyyaml requests setuptools "
        "xmlschema",
    ),
}


def pip(python, *args):
    done = subprocess.run([python, "-m", "pip", *map(str, args)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def download(name, project):
    download_release(name, SUITES[name].version, project)


def download_release(name, version, project, python=""):
    """Unpacks a source distribution. uv finds it, since pip would build it to read its metadata."""
    resolve = [sys.executable, "-m", "uv", "pip", "compile", "-q", "--no-deps"]
    resolve += [f"--python-version={python}"] if python else []
    lock = subprocess.check_output(
        [*resolve, "--format=pylock.toml", "-"], input=f"{name}=={version}", text=True
    )
    (package,) = tomllib.loads(lock)["packages"]
    with requests.get(package["sdist"]["url"], stream=True, timeout=60) as reply:
        reply.raise_for_status()
        with tarfile.open(fileobj=reply.raw, mode="r|gz") as packed:
            packed.extractall(project.base / "unpacked", filter="data")
    (folder,) = (project.base / "unpacked").iterdir()
    for entry in folder.iterdir():
        entry.replace(project.path / entry.name)
