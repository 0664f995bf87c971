"""Finds the options of a CMake project that builds for the CPU unless it is told otherwise."""

from __future__ import annotations

import re

from .metadata import Project, names_in

_CHOICE = re.compile(r'^\s*set\s*\(\s*(\w+)\s+"?(cpu)"?\s+CACHE\b', re.I | re.M)
_SWITCH = re.compile(
    r'^\s*option\s*\(\s*(\w+_CUDA)\s+"[^"]*"\s*(?:OFF|FALSE|NO|0)?\s*\)', re.I | re.M
)
_TURNS_OFF = re.compile(r"(^|_)(NO|DISABLE|WITHOUT|SKIP|STATIC|DEBUG)_", re.I)
# An example in the comments shows that the option takes capabilities as `89`, like CUDAARCHS.
_ARCHITECTURES = re.compile(r'-D(\w*(?:COMPUTE_CAPABILIT|CUDA_ARCH)\w*)="?\d\d\b')


def cuda_options(project: Project, configured: str) -> list[str]:
    """The `-D` options that turn CUDA on, except those that the text `configured` mentions."""
    text = project.text("CMakeLists.txt")
    configured += project.text("pyproject.toml") + project.setup_py.text
    cuda = re.findall(r"\bcuda\b", text, re.I)
    options = {name: "ON" for name in _SWITCH.findall(text) if not _TURNS_OFF.search(name)}
    for name, cpu in _CHOICE.findall(text) if cuda else ():
        options[name] = "CUDA" if cpu.isupper() else "cuda"
    if not options or any(name in configured for name in options):
        return []
    options.update(dict.fromkeys(_ARCHITECTURES.findall(text), "$CUDAARCHS"))
    return [f"-D{name}={value}" for name, value in options.items()]


def reads_cmake_args(project: Project) -> bool:
    """Whether the build backend passes the variable CMAKE_ARGS on to CMake."""
    backends = {"scikit-build", "scikit-build-core"}.intersection(
        names_in(project.build_requirements)
    )
    return bool(backends) or "CMAKE_ARGS" in project.setup_py.text
