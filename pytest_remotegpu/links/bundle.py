"""The agent as a program to send, so that a machine always has the controller's version."""

from __future__ import annotations

import ast
import base64
import bz2
import functools
import hashlib
import json
import posixpath
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import UsageError
from ..packing import minify
from ..protocol.spec import JobSpec

# Reads the program from stdin, where no limit on a command's length applies.
STREAM_LOADER = (
    "import sys,zlib,base64;exec(zlib.decompress(base64.b64decode(sys.stdin.buffer.readline())))"
)
_PACKAGE = Path(__file__).parents[1]
_LIVE_ENTRY = "agent/daemon/server.py"
_LOGS_ENTRY = "agent/daemon/static.py"
# These are started as processes of their own, so no import leads to them.
_PROGRAMS = ("agent/runner/forkserver.py", "agent/setup/probe.py")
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
exec(bz2.decompress(base64.b64decode(text)))"""


def optional_modules(job: JobSpec) -> tuple[str, ...]:
    """What this job needs of the modules that the agent imports only inside a function.

    The logs link has room for no others.
    """
    needed = {
        "agent/setup/venv.py": job["own_environment"],
        "agent/setup/activation.py": job["activate"] is not None,
    }
    return tuple(path for path, is_needed in needed.items() if is_needed)


def _imported_by(path: str, source: str) -> Iterator[str]:
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.level:
            parts = [path, *[".."] * node.level, *(node.module or "").split(".")]
            base = posixpath.normpath(posixpath.join(*parts))
            for name in (base, *(f"{base}/{alias.name}" for alias in node.names)):
                if (_PACKAGE / f"{name}.py").is_file():
                    yield f"{name}.py"


def _with_imports(paths: Iterable[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    unread = list(paths)
    while unread:
        if (path := unread.pop()) not in sources:
            sources[path] = (_PACKAGE / path).read_text()
            unread += _imported_by(path, sources[path])
    return dict(sorted(sources.items()))


def _program(entry: str, modules: Mapping[str, str]) -> str:
    # Real line breaks compress better than escaped ones.
    texts = ",".join(f"{path!a}:'''{_quoted(text)}'''" for path, text in modules.items())
    name = entry.removesuffix(".py").replace("/", ".")
    return f"MODULES = {{{texts}}}\nENTRY = {name!a}\n{_LAUNCHER}"


def _quoted(text: str) -> str:
    return text.replace("\\", "\\\\").replace("''", "'\\'") + "\n"


@functools.cache
def _live_program() -> str:
    patterns = ("protocol/*.py", "agent/daemon/*.py", "agent/setup/*.py", "agent/runner/*.py")
    paths = sorted(path for pattern in patterns for path in _PACKAGE.glob(pattern))
    modules = {path.relative_to(_PACKAGE).as_posix(): path.read_text() for path in paths}
    return _program(_LIVE_ENTRY, modules)


def agent_digest() -> str:
    """A kept machine has the agent of the run that rented it."""
    return hashlib.sha256(_live_program().encode()).hexdigest()


def stream_program(home: str, start: Mapping[str, object]) -> bytes:
    """The line that `STREAM_LOADER` waits for."""
    source = f"HOME = {home!a}\nSTART = {start!a}\n{_live_program()}"
    return base64.b64encode(zlib.compress(source.encode())) + b"\n"


@functools.cache
def logs_modules(optional: tuple[str, ...]) -> dict[str, str]:
    sources = _with_imports([_LOGS_ENTRY, *_PROGRAMS, *optional])
    libraries = [path for path in sources if not path.startswith("agent/")]
    return minify(sources, ("main", "serve"), libraries)


def logs_bundle(
    job: JobSpec, shard: Mapping[str, object], variables_room: int, loader_room: int
) -> tuple[str, dict[str, str]]:
    """A loader and the variables that it reads. What overflows those goes in the loader."""
    start = json.loads(json.dumps({"job": job, "share": shard}))
    program = _program(_LOGS_ENTRY, logs_modules(optional_modules(job)))
    source = f"HOME = '~/remotegpu'\nSTART = {start!a}\n{program}"
    text = base64.b64encode(bz2.compress(source.encode())).decode()
    loader = _LOGS_LOADER.format(rest=text[variables_room:], checksum=zlib.crc32(text.encode()))
    if len(loader) > loader_room:
        raise UsageError(
            "The arguments, `env` values and last failures of this run are too long for the logs "
            "link. Name folders rather than files, leave out --lf and --ff, or use a live link."
        )
    return loader, {"REMOTE_GPU_CODE": text[:variables_room]}
