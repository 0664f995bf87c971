"""The agent as a program to send, so that a machine always has the controller's version."""

from __future__ import annotations

import base64
import bz2
import functools
import hashlib
import json
import zlib
from pathlib import Path
from typing import Any

from .. import agent
from ..errors import UsageProblem
from ..packing import strip_source

# Reads the program from stdin, where no limit on a command's length applies.
STREAM_LOADER = (
    "import sys,zlib,base64;exec(zlib.decompress(base64.b64decode(sys.stdin.buffer.readline())))"
)
_ONLY_LIVE = (
    *("live", "dispatch", "liveworker", "upload", "sync", "staleness", "generators"),
    *("overlay", "preload", "shortcuts", "command"),
)
_ONLY_RECORDED = ("recorded", "frames")
# Expects MODULES, ENTRY, HOME and START. It is in old syntax, to be able to refuse an old Python.
_LAUNCHER = """
import importlib, os, sys
if sys.version_info < (3, 9):
    sys.exit("remotegpu needs Python 3.9 or newer, and this is " + sys.version.split()[0])
home = os.path.expanduser(HOME)
folder = home + "/agent/remotegpu_agent/"
os.makedirs(home, 0o700, True)
if os.stat(home).st_uid != os.getuid():
    sys.exit(home + " is not ours")
os.makedirs(folder, exist_ok=True)
for name, text in MODULES.items():
    if not os.path.exists(folder + name):
        with open(folder + "draft%d" % os.getpid(), "w") as file:
            file.write(text)
        os.replace(file.name, folder + name)
sys.path.insert(0, home + "/agent")
importlib.import_module("remotegpu_agent." + ENTRY).main(home, START)
"""
_LOGS_LOADER = """\
import os,base64,json,bz2,zlib
def load(text,crc):
 assert zlib.crc32(text.encode())==crc,"the agent was damaged on its way here"
 return bz2.decompress(base64.b64decode(text))
HOME="~/remotegpu"
START=json.loads(load(os.environ.pop("REMOTE_GPU_ORDERS")+{rest!r},{orders_crc}))
exec(load(os.environ.pop("REMOTE_GPU_CODE"),{code_crc}))"""


@functools.cache
def _program(entry: str, without: tuple[str, ...]) -> str:
    paths = sorted(Path(agent.__file__).parent.glob("*.py"))
    modules = {path.name: path.read_text() for path in paths if path.stem not in without}
    if entry == "recorded":
        modules = {name: strip_source(text) for name, text in modules.items()}
    # Real line breaks compress better than escaped ones.
    texts = ",".join(f"{name!a}:'''{_quoted(text)}'''" for name, text in modules.items())
    return f"MODULES = {{{texts}}}\nENTRY = {entry!a}\n{_LAUNCHER}"


def _quoted(text: str) -> str:
    return text.replace("\\", "\\\\").replace("''", "'\\'") + "\n"


def agent_digest() -> str:
    """A kept machine has the agent of the run that rented it."""
    return hashlib.sha256(_program("live", _ONLY_RECORDED).encode()).hexdigest()


def stream_program(home: str, start: dict[str, Any]) -> bytes:
    """The line that `STREAM_LOADER` waits for."""
    source = f"HOME = {home!a}\nSTART = {start!a}\n{_program('live', _ONLY_RECORDED)}"
    return base64.b64encode(zlib.compress(source.encode())) + b"\n"


def _pack(text: str) -> str:
    return base64.b64encode(bz2.compress(text.encode())).decode()


@functools.cache
def packed_agent() -> str:
    return _pack(_program("recorded", _ONLY_LIVE))


def logs_bundle(
    start: dict[str, Any], variables_room: int, loader_room: int
) -> tuple[str, dict[str, str]]:
    """A loader and the variables that it reads. Orders that overflow those go in the loader."""
    code, orders = packed_agent(), _pack(json.dumps(start, separators=(",", ":")))
    room = variables_room - len(code)
    loader = _LOGS_LOADER.format(
        rest=orders[room:],
        orders_crc=zlib.crc32(orders.encode()),
        code_crc=zlib.crc32(code.encode()),
    )
    if len(loader) > loader_room:
        raise UsageProblem(
            "The arguments, `env` values and last failures of this run are too long for the logs "
            "link. Name folders rather than files, leave out --lf and --ff, or use a live link."
        )
    return loader, {"REMOTE_GPU_CODE": code, "REMOTE_GPU_ORDERS": orders[:room]}
