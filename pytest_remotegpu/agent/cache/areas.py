"""The folders that are carried, and their keys: all that their tools do not key themselves."""

from __future__ import annotations

import contextlib
import getpass
import hashlib
import json
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ...protocol.cache import BUILD, COMPILE, CacheSpec
from ..setup.changes import scan
from ..setup.inputs import NATIVE

if TYPE_CHECKING:
    from ..setup.prepare import Machine

_HEADER = re.compile(r"\.(cuh|h(h|pp|xx|\+\+)?|H|in[cl]|[it]pp|t(cc|xx))$")
_COMPILED = re.compile(r"\.(cu|c(c|pp|xx|\+\+)?|C|pyx)$")
# With these, a graph that Inductor has cached depends on code that is not in the graph.
_EXTENDS_INDUCTOR = re.compile(
    rb"torch\.library|from torch import .*library|custom_op|triton_op|allow_in_graph|cpp_extension"
    rb"|load_library|register_(lowering|decomposition|fake|meta|replacement)|_custom_\w*pass"
)
_TEST_MODULE = re.compile(r"(?:.*/)?(test_\w*)\.py")
_IMPORTED_TEST = re.compile(rb"(?m)^\s*(?:from|import) .*")
_INSTRUCTION_SETS = re.compile(r"\b(?:avx|amx|sse|sve|bmi|fma|f16c|gfni|vaes|asimd|bf16|i8mm)\w*")
_FRAMEWORK = re.compile(r".*(torch|triton|jax|cupy|numba|llvmlite|nvidia|cuda).*|numpy")
# The project's own version may change with every commit, and its sources are in the keys.
_PACKAGES = """import importlib.metadata as m, json, sys
found = {"Python": sys.version}
for d in [*m.distributions()][::-1]:
    origin = d.read_text("direct_url.json") or ""
    if "dir_info" not in origin:
        found[str(d.metadata["Name"]).lower()] = d.version + origin * ("vcs_info" in origin)
print(json.dumps(found))"""

# What of the install an area depends on.
Needs = Literal["nothing", "frameworks", "packages"]


@dataclass(frozen=True)
class Area:
    name: str
    folder: Path
    key: str
    needs: Needs = "nothing"
    # Points its tool to the folder. A folder that the user has named has none.
    variable: str = ""
    # An index names its files by number, so they travel together, and never join others.
    is_indivisible: bool = False


def digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes() if path.is_file() else b""
    return b""


def instruction_sets() -> list[str]:
    return sorted(set(_INSTRUCTION_SETS.findall(_read(Path("/proc/cpuinfo")).decode())))


class Sources:
    """Digests of the project's files, and what they show of its use of compilers."""

    def __init__(self, root: str) -> None:
        native, modules, imported = {}, {}, set()
        self.extends_inductor = self.loads_extensions = self.includes_headers = False
        for name in scan(root):
            if name.endswith(".py"):
                text = _read(Path(root, name))
                modules[name] = hashlib.sha256(text).hexdigest()
                imported.update(re.findall(rb"test_\w*", b" ".join(_IMPORTED_TEST.findall(text))))
                self.extends_inductor |= bool(_EXTENDS_INDUCTOR.search(text))
                self.loads_extensions |= b"cpp_extension" in text
                self.includes_headers |= b"#include" in text
                # A test module's code reaches another's only by an import, or by registering it.
                if _EXTENDS_INDUCTOR.search(text) and (test := _TEST_MODULE.fullmatch(name)):
                    imported.add(test[1].encode())
            if NATIVE.search(name):
                native[name] = hashlib.sha256(_read(Path(root, name))).hexdigest()
        for name in list(modules):
            if (test := _TEST_MODULE.fullmatch(name)) and test[1].encode() not in imported:
                del modules[name]
        self.native = digest(native)
        self.everything = digest(native, modules)
        self.header_names = digest(sorted(filter(_HEADER.search, native)))
        self.has_native_code = any(map(_COMPILED.search, native))


def _platform(machine: Machine, spec: CacheSpec) -> list[object]:
    architectures = sorted({gpu[2] for gpu in machine.health.gpus.values()})
    system = _read(Path("/etc/os-release")).decode(errors="replace")
    return [spec["image"], system, platform.machine(), architectures]


def _own_folder(machine: Machine, name: str) -> Path:
    return Path(machine.home, "caches", name)


def ccache_area(machine: Machine, spec: CacheSpec) -> Area:
    key = digest("ccache", _platform(machine, spec), machine.job["install"])
    return Area("ccache", _own_folder(machine, "ccache"), key, variable="CCACHE_DIR")


def compile_areas(machine: Machine, spec: CacheSpec, sources: Sources) -> Iterator[Area]:
    job, cpu = machine.job, instruction_sets()
    flags = {
        name: value
        for name, value in job["env"].items()
        if re.search("FLAGS|^(CC|CXX)$|^(TRITON|TORCH|CUPY|JAX|XLA|NUMBA|CUDA)", name)
        if name not in job["secrets"]
    }
    common = [_platform(machine, spec), job["install"], job["python"], flags]
    graphs = sources.everything if sources.extends_inductor else sources.native
    kernels = sources.everything if sources.includes_headers else sources.native
    table: list[tuple[str, str, Needs, list[object]]] = [
        ("triton", "TRITON_CACHE_DIR", "frameworks", []),
        # These two also compile for the CPU, with the instructions of the one that they run on.
        ("inductor", "TORCHINDUCTOR_CACHE_DIR", "packages", [cpu, graphs]),
        ("jax", "JAX_COMPILATION_CACHE_DIR", "frameworks", [cpu]),
        # CuPy does not look at what a kernel includes, nor Numba at other modules that it calls.
        ("cupy", "CUPY_CACHE_DIR", "packages", [kernels]),
        ("numba", "NUMBA_CACHE_DIR", "packages", [sources.everything]),
        ("driver", "CUDA_CACHE_PATH", "nothing", [machine.health.driver]),
    ]
    for name, variable, needs, facts in table:
        if variable not in job["env"]:
            key, folder = digest(name, common, facts), _own_folder(machine, name)
            yield Area(name, folder, key, needs, variable, name in ("numba", "driver"))


def named_areas(machine: Machine, spec: CacheSpec) -> Iterator[Area]:
    """Where the tests run in place, such a folder stays anyway."""
    for part in spec["parts"]:
        if part not in (COMPILE, BUILD) and not machine.in_place:
            folder = Path(machine.root, machine.job["cwd"], os.path.expanduser(part)).resolve()
            yield Area(part, folder, digest("folder", part, machine.job["cwd"]))


def tool_digests(machine: Machine) -> dict[Needs, str]:
    """Call this after the install."""
    packages = json.loads(machine.ask(machine.python, "-c", _PACKAGES))
    frameworks = {name: packages[name] for name in packages if _FRAMEWORK.fullmatch(name)}
    environment = machine.environment
    commands = (environment.get("CC", "cc"), environment.get("CXX", "c++"), "nvcc")
    compilers = [machine.ask("sh", "-c", f"{command} --version") for command in commands]
    return {
        "nothing": digest(),
        "frameworks": digest(packages["Python"], frameworks, compilers),
        "packages": digest(packages, compilers),
    }


def default_folders() -> list[Path]:
    """Where the tools that compile in their own process keep their results without us."""
    inductor = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    return [inductor, Path.home() / ".triton/cache", Path.home() / ".cupy/kernel_cache"]
