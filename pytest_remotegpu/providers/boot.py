"""Turns our modules into the script that a container runs when it starts."""

from __future__ import annotations

import ast
import base64
import functools
import importlib
import inspect
import json
import shlex
import zlib
from types import ModuleType
from typing import Any

from ..packing import strip_source
from .base import MACHINE_HOME, Launch

_FIND_PYTHON = """\
find_python() {
  for python in /venv/main/bin/python /opt/conda/bin/python python3; do
    command -v "$python" >/dev/null && return
  done
  return 1
}
need_python() {
  find_python && return
  DEBIAN_FRONTEND=noninteractive timeout 90 sh -c 'dpkg --configure -a; apt-get update &&
    apt-get install -y --no-install-recommends python3 python3-dev python3-pip build-essential'
  find_python
}"""
_NO_PYTHON = "echo 'remotegpu: the watchdog cannot run (the image needs Python 3.9 or newer)'"
_PACKAGE = __name__.partition(".")[0]


@functools.cache
def standalone(*modules: ModuleType) -> str:
    """One program, in which each `from module import name` is replaced by that module's source.

    That goes for relative imports and those of this package. All others must exist on the machine.
    """
    sources: dict[ModuleType, str] = {}

    def include(module: ModuleType) -> None:
        if module in sources:
            return
        lines = inspect.getsource(module).splitlines(True)
        for node in ast.parse("".join(lines)).body:
            if not isinstance(node, ast.ImportFrom):
                continue
            name = "." * node.level + (node.module or "")
            if node.level or name.partition(".")[0] == _PACKAGE:
                imported = importlib.import_module(name, module.__package__)
                for alias in node.names:
                    # A package only re-exports the name, so take the module that defines it.
                    is_package = hasattr(imported, "__path__")
                    origin = is_package and inspect.getmodule(getattr(imported, alias.name))
                    include(origin or imported)
            elif name != "__future__":
                continue
            for number in range(node.lineno - 1, node.end_lineno or 0):
                lines[number] = ""
        sources[module] = strip_source("".join(lines))

    for module in modules:
        include(module)
    return "\n".join(["from __future__ import annotations", *sources.values()])


def watchdog_orders(launch: Launch, lease: float) -> dict[str, Any]:
    return {
        "home": MACHINE_HOME,
        "paid_until": launch.paid_until,
        "latest": launch.latest,
        "lease": lease,
        "live": not launch.loader,
        "loader": launch.loader,
    }


def literal(data: dict[str, Any]) -> str:
    """Python source for plain data, in double quotes, which a shell script need not escape."""
    return f"dict({','.join(f'{name}={_constant(value)}' for name, value in data.items())})"


def _constant(value: object) -> str:
    text = json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)
    return text.replace("$", r"\x24")


def python_script(source: str, call: str, last_resort: str | None = None) -> str:
    """A script for `sh` that finds or installs Python, and runs `source` and then `call`.

    Only `source` is compressed, so the provider's console shows what the machine was told.

    Where an exit does not end the bill, `last_resort` is a command that does. It runs if Python
    cannot or has stopped, and then the script starts over.
    """
    return _launcher(shlex.quote(_program(source, call)), last_resort)


def python_script_without_dollars(source: str, call: str, last_resort: str) -> str:
    """The same, for Vast, where one report says that `$` does not survive in a start script.

    The shell's part is sent as base64. The program is its argument, and so is not encoded twice.
    """
    # The braces make the shell read all of its input before a command such as apt-get can.
    launcher = "{\n" + _launcher('"$1"', last_resort) + "} </dev/null\n"
    encoded = base64.b64encode(launcher.encode()).decode()
    return f"echo {encoded} | base64 -d | sh -s {shlex.quote(_program(source, call))}\n"


def _program(source: str, call: str) -> str:
    packed = base64.b64encode(zlib.compress(source.encode(), 9)).decode()
    return f'import base64,zlib;exec(zlib.decompress(base64.b64decode("{packed}")))\n{call}'


def _launcher(program: str, last_resort: str | None) -> str:
    # Not `exec`: as the first process, the shell collects the orphans that tests leave.
    run = f'need_python && "$python" -I -c {program}'
    if last_resort is None:
        return f"{_FIND_PYTHON}\n{run} && exit\n{_NO_PYTHON}\nexit 1\n"
    return f"{_FIND_PYTHON}\nwhile :; do\n{run}\n{_NO_PYTHON}\n{last_resort}\nsleep 5\ndone\n"
