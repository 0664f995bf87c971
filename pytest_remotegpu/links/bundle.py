"""The agent as a program to send, so that a machine always has the controller's version."""

from __future__ import annotations

import base64
import bz2
import functools
import hashlib
import json
import threading
import zlib
from collections.abc import Mapping
from pathlib import Path

from ..errors import UsageError
from ..packing import minify
from ..protocol.spec import JobSpec, LogsStart

# Reads the program from stdin, where no limit on a command's length applies.
STREAM_LOADER = (
    "import sys,zlib,base64;exec(zlib.decompress(base64.b64decode(sys.stdin.buffer.readline())))"
)
_PACKAGE = Path(__file__).parents[1]
_LIVE_ENTRY = "agent/daemon/server.py"
_LOGS_ENTRY = "agent/daemon/static.py"
# These are started as processes of their own, so no import leads to them.
_PROGRAMS = ("agent/runner/forkserver.py", "agent/setup/probe.py")
_DIFFER_BY_MACHINE = ("env", "shard", "shards")
# Machines are rented on several threads, and one packing serves them all.
_PACKING = threading.Lock()
# Expects MODULES, ENTRY, HOME and START. It is in old syntax, to be able to refuse an old Python.
# Tools such as Hypothesis take any module outside a `site-packages` for the project's own.
_LAUNCHER = """
import importlib, os, sys
if sys.version_info < (3, 9):
    sys.exit("remotegpu needs Python 3.9 or newer, and this is " + sys.version.split()[0])
home = os.path.expanduser(HOME)
site = home + "/agent/site-packages"
os.makedirs(home, 0o700, True)
if os.stat(home).st_uid != os.getuid():
    sys.exit(home + " is not ours")
for name, text in MODULES.items():
    path = site + "/remotegpu_agent/" + name
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path + str(os.getpid()), "w") as file:
            file.write(text)
        os.replace(file.name, path)
sys.path.insert(0, site)
importlib.import_module("remotegpu_agent." + ENTRY).main(home, START)
"""
_LOGS_LOADER = """\
import os,base64,bz2,zlib
text=os.environ.pop("REMOTE_GPU_CODE")+{rest!r}
assert zlib.crc32(text.encode())=={checksum},"the agent was damaged on its way here"
exec(bz2.decompress(base64.b64decode(text))[::-1])"""


def _program(entry: str, modules: Mapping[str, str]) -> str:
    # Real line breaks compress better than escaped ones.
    texts = ",".join(f"{path!a}:'''{_quoted(text)}'''" for path, text in modules.items())
    name = entry.removesuffix(".py").replace("/", ".")
    return f"MODULES = {{{texts}}}\nENTRY = {name!a}\n{_LAUNCHER}"


def _quoted(text: str) -> str:
    return text.replace("\\", "\\\\").replace("''", "'\\'") + "\n"


@functools.cache
def _live_program() -> str:
    folders = ("protocol", "agent/daemon", "agent/setup", "agent/runner", "agent/cache")
    paths = sorted(path for folder in folders for path in _PACKAGE.glob(f"{folder}/*.py"))
    modules = {path.relative_to(_PACKAGE).as_posix(): path.read_text("utf-8") for path in paths}
    return _program(_LIVE_ENTRY, modules)


def agent_digest() -> str:
    """A kept machine has the agent of the run that rented it."""
    return hashlib.sha256(_live_program().encode()).hexdigest()


def stream_program(home: str, start: Mapping[str, object]) -> bytes:
    """The line that `STREAM_LOADER` waits for."""
    source = f"HOME = {home!a}\nSTART = {start!a}\n{_live_program()}"
    return base64.b64encode(zlib.compress(source.encode())) + b"\n"


def logs_modules(job: JobSpec) -> dict[str, str]:
    """The agent without all that this job does not need."""
    alike = {key: value for key, value in job.items() if key not in _DIFFER_BY_MACHINE}
    with _PACKING:
        return _minified(json.dumps(alike))


@functools.cache
def _minified(job_text: str) -> dict[str, str]:
    job = json.loads(job_text)
    # The project is always cloned. The scheduler knows no durations, and may have one worker.
    known = {"job": job, "uploaded": False, "in_place": False, "durations": {}}
    if job["workers"] == 1 and not job["gpus_per_worker"]:
        known["expected"] = 1
    return minify(_PACKAGE, [_LOGS_ENTRY, *_PROGRAMS], ("main", "serve"), known)


def logs_bundle(
    start: LogsStart, variables_room: int, loader_room: int
) -> tuple[str, dict[str, str]]:
    """A loader and the variables that it reads. What overflows those goes in the loader."""
    program = _program(_LOGS_ENTRY, logs_modules(start["job"]))
    source = f"HOME = '~/remotegpu'\nSTART = {start!a}\n{program}"
    # bz2 predicts each byte from those after it, and code is easier to predict from those before.
    text = base64.b64encode(bz2.compress(source.encode()[::-1])).decode()
    loader = _LOGS_LOADER.format(rest=text[variables_room:], checksum=zlib.crc32(text.encode()))
    if len(loader) > loader_room:
        raise UsageError(
            "The arguments, `env` values and last failures of this run are too long for the logs "
            "link. Name folders rather than files, leave out --lf and --ff, or use a live link."
        )
    return loader, {"REMOTE_GPU_CODE": text[:variables_room]}
