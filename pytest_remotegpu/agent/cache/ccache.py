"""Puts ccache in front of the machine's C, C++ and CUDA compilers."""

from __future__ import annotations

import json
import os
import platform
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..setup.changes import remove
from .areas import Area, Sources, instruction_sets

if TYPE_CHECKING:
    from ..setup.prepare import Machine

_COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++")
# The one that torch would call: that of the toolkit which a variable names, or that on the PATH.
_NVCC_OF_TORCH = '"${CUDA_HOME:+$CUDA_HOME/bin/}nvcc"'
# The distribution's package, unpacked into our own folder: that needs no root, takes no lock that
# the project's own `apt-get` could want, and leaves nothing on a host that stays.
_FETCH = """
set -e
mkdir -p "$1/lists/partial" "$1/archives/partial"
cd "$1"
get() { apt-get -qq -o Dir::State::lists="$PWD/lists" -o Dir::Cache="$PWD" \
  -o Debug::NoLocking=1 -o APT::Sandbox::User= "$@"; }
get update || true
get install -y --download-only --no-install-recommends ccache
for package in archives/*.deb; do dpkg -x "$package" root; done
rm -rf lists archives ./*.bin
"""


def _write_script(path: Path, command: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    path.chmod(0o755)


class Ccache:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._folder = Path(machine.home, "compilers")
        # While the first exists, compilers wait, and say so with the second.
        self._gate, self._waiting = self._folder / "gate", self._folder / "waiting"
        script = Path(__file__).with_name("launcher.py")
        self._launcher = shlex.join([sys.executable, "-IS", str(script), str(self._folder)])
        self._program = machine.which("ccache") or ""
        self._variables: dict[str, str] = {}

    def find(self, may_fetch: bool) -> bool:
        """Whether the machine has ccache now."""
        package = Path(self._machine.home, "tools", "ccache-package")
        program = package / "root/usr/bin/ccache"
        if not self._program and may_fetch and not program.exists():
            self._machine.ask("sh", "-c", _FETCH, "sh", str(package))
        if not self._program and program.exists():
            libraries = [*package.glob("root/usr/lib/*-gnu"), os.environ.get("LD_LIBRARY_PATH")]
            self._variables["LD_LIBRARY_PATH"] = ":".join(map(str, filter(None, libraries)))
            self._program = str(program)
        return bool(self._program)

    def close_gate(self) -> None:
        remove(self._waiting)
        self._gate.write_text(str(os.getpid()))

    def open_gate(self) -> None:
        remove(self._gate)

    def is_wanted(self) -> bool:
        """Whether a compiler has come to the gate."""
        return self._waiting.exists()

    def switch_on(self, area: Area, sources: Sources) -> None:
        machine, folder = self._machine, self._folder
        folder.mkdir(exist_ok=True)
        remove(folder / "environments")
        # Debian's Python builds extensions with the longer names.
        prefixed = [f"{platform.machine()}-linux-gnu-{name}" for name in ("gcc", "g++")]
        for name in filter(machine.which, (*_COMPILERS, *prefixed)):
            _write_script(folder / "bin" / name, f"{self._launcher} {name}")
        variables = {
            **self._variables,
            area.variable: str(area.folder),
            # With relative paths, it does not matter where a machine has the project.
            "CCACHE_BASEDIR": "/",
            "CCACHE_NOHASHDIR": "1",
            # A new file is hashed like any other. ccache's own caution would skip the cache.
            "CCACHE_SLOPPINESS": "include_file_mtime,include_file_ctime,locale",
        }
        # ccache does not notice a new header that hides another of the same name.
        facts = {"headers": sources.header_names, "cpu": instruction_sets()}
        settings = {"ccache": self._program, "variables": variables, **facts}
        (folder / "settings.json").write_text(json.dumps(settings))
        environment = machine.environment
        # A newer torch would put a ccache that it finds in front of ours.
        environment["TORCH_NO_COMPILER_WRAPPER"] = "1"
        if environment.get("CUDA_HOME") or (
            machine.which("nvcc") and "CUDA_PATH" not in environment
        ):
            _write_script(folder / "nvcc", f"{self._launcher} {_NVCC_OF_TORCH}")
            environment.setdefault("PYTORCH_NVCC", str(folder / "nvcc"))
        self._put_on_path(folder / "bin")

    def reach_build_tools(self) -> None:
        """CMake, and whatever calls the `nvcc` on the PATH."""
        launch, mirror = self._folder / "launch", self._folder / "cuda"
        _write_script(launch, self._launcher)
        for language in ("C", "CXX", "CUDA"):
            self._machine.environment.setdefault(f"CMAKE_{language}_COMPILER_LAUNCHER", str(launch))
        nvcc = Path(self._machine.which("nvcc") or "/bin/nvcc").resolve()
        if not (nvcc.parents[1] / "nvvm").exists():
            return
        # Many builds look for the rest of the toolkit beside nvcc.
        remove(mirror)
        _write_script(mirror / "bin/nvcc", f"{self._launcher} {shlex.quote(str(nvcc))}")
        for path in nvcc.parents[1].iterdir():
            if path.name != "bin":
                (mirror / path.name).symlink_to(path)
        for path in nvcc.parent.iterdir():
            if path.name.startswith(("nv", "cu", "ptxas", "fatbinary", "crt")) and path != nvcc:
                (mirror / "bin" / path.name).symlink_to(path)
        self._put_on_path(mirror / "bin")

    def _put_on_path(self, folder: Path) -> None:
        environment = self._machine.environment
        environment["PATH"] = f"{folder}:{environment.get('PATH', os.defpath)}"
