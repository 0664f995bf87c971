"""Runs a compiler through ccache. A script: `launcher.py FOLDER COMPILER ARGUMENT...`.

FOLDER is the one that `ccache.py` has laid out. ccache keys a result by the compiler, its arguments
and the content of each file that it reads. This script closes the gaps in that.
"""

import contextlib
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zlib

# pip and uv install a build's requirements into a folder with a new name each time.
_BUILD_ENVIRONMENT = re.compile(
    r"(-I|-isystem=?|)(/.*/(?:pip-build-env-\w+|builds-v\d+/\.tmp\w+))(/.*)"
)
_NOT_COMPILED = shutil.ignore_patterns("*.so", "*.so.*", "*.a", "*.py", "__pycache__", "bin")
# An older ccache knows only the short forms. `-MMD` leaves out the headers of torch and CUDA.
_NVCC_OPTIONS = {
    "--generate-dependencies-with-compile": "-MD",
    "--generate-nonsystem-dependencies-with-compile": "-MD",
    "-MMD": "-MD",
    "--dependency-output": "-MF",
    "--dependency-target-name": "-MT",
    "--compile": "-c",
}
_NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


def _checksum(value: object) -> str:
    return f"{zlib.crc32(repr(value).encode()):08x}"


def _wait_at_gate(folder: str) -> None:
    """The gate holds the agent's process id, and stands while cached results may yet arrive."""
    with contextlib.suppress(OSError, ValueError):
        while True:
            with open(f"{folder}/gate") as gate:
                os.kill(int(gate.read()), 0)
            open(f"{folder}/waiting", "w").close()
            time.sleep(0.1)


def _with_steady_path(folder: str, argument: str) -> str:
    """Points the compiler to a copy of such a folder. ccache would see through a link."""
    found = _BUILD_ENVIRONMENT.fullmatch(argument)
    if not (found and os.path.exists(found[2] + found[3])):
        return argument
    option, original, rest = found.groups()
    packages = (glob.glob(f"{original}{depth}/lib/*/*/*-info") for depth in ("", "/*"))
    names = sorted(os.path.basename(path) for paths in packages for path in paths)
    copy = f"{folder}/environments/{_checksum(names)}"
    if not os.path.exists(copy):
        draft = f"{copy}.{os.getpid()}"
        # Another compiler may have been quicker, or the disk may be full.
        with contextlib.suppress(OSError):
            shutil.copytree(original, draft, symlinks=True, ignore=_NOT_COMPILED)
            os.rename(draft, copy)
        shutil.rmtree(draft, ignore_errors=True)
    return option + copy + rest if os.path.exists(copy + rest) else argument


def main(folder: str, compiler: str, *given: str) -> int:
    environment, shims = os.environ, (f"{folder}/bin", f"{folder}/cuda/bin")
    environment["PATH"] = ":".join(each for each in os.get_exec_path() if each not in shims)
    if os.path.dirname(compiler) in shims:
        compiler = os.path.basename(compiler)
    # ccache sets this variable for the compiler that it starts.
    if not {"-c", "--compile"} & set(given) or "CCACHE_DISABLE" in environment:
        os.execvp(compiler, [compiler, *given])
    _wait_at_gate(folder)
    with open(f"{folder}/settings.json") as file:
        settings = json.load(file)
    arguments = [_with_steady_path(folder, each) for each in given]
    facts = [settings["headers"], *map(environment.get, _NVCC_VARIABLES)]
    if any(each == "native" or "=native" in each for each in given):
        facts.append(settings["cpu"])
    environment.update(settings["variables"])
    environment["CCACHE_COMPILERCHECK"] = f"%compiler% --version; echo {_checksum(facts)}"
    with tempfile.NamedTemporaryFile(suffix=".d") as dependencies:
        if os.path.basename(compiler) == "nvcc":
            # `nvcc -E` shows only the GPU's side of a file, so ccache must not go by that: it
            # would miss an edit to the host's. In depend mode it goes by the files themselves.
            environment["CCACHE_DEPEND"] = "1"
            arguments = [_NVCC_OPTIONS.get(each, each) for each in arguments]
            if "-MD" not in arguments:
                arguments += ["-MD", "-MF", dependencies.name]
        # Without `close_fds`, a compiler still reaches make's job server.
        return subprocess.call([settings["ccache"], compiler, *arguments], close_fds=False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
