"""Runs a compiler through ccache. A script: `launcher.py FOLDER COMPILER ARGUMENT...`.

FOLDER is the one that `ccache.py` has laid out. ccache keys a result by the compiler, its arguments
and the content of each file that it reads. This script closes the gaps in that.
"""

import contextlib
import glob
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib

# pip and uv install a build's requirements into a folder with a new name each time.
_BUILD_ENVIRONMENT = re.compile(r"/[^=:,]*/(pip-build-env-\w+|builds-v\d+/\.tmp\w+)(?=/)")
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


def _with_steady_paths(folder: str, argument: str) -> str:
    def link_to(found: re.Match[str]) -> str:
        packages = glob.glob(f"{found[0]}/*/lib/*/*/*-info") + glob.glob(
            f"{found[0]}/lib/*/*/*-info"
        )
        link = f"{folder}/environment-{_checksum(sorted(map(os.path.basename, packages)))}"
        if not os.path.exists(link):
            os.symlink(found[0], f"{link}.{os.getpid()}")
            os.replace(f"{link}.{os.getpid()}", link)
        return link

    return _BUILD_ENVIRONMENT.sub(link_to, argument)


def main(folder: str, compiler: str, *given: str) -> int:
    environment, shims = os.environ, (f"{folder}/bin", f"{folder}/cuda/bin")
    environment["PATH"] = ":".join(each for each in os.get_exec_path() if each not in shims)
    if os.path.dirname(compiler) in shims:
        compiler = os.path.basename(compiler)
    plain = [compiler, *given]
    # ccache sets this variable for the compiler that it starts.
    if not {"-c", "--compile"} & set(given) or "CCACHE_DISABLE" in environment:
        os.execvp(compiler, plain)
    _wait_at_gate(folder)
    with open(f"{folder}/settings.json") as file:
        settings = json.load(file)
    arguments = [_with_steady_paths(folder, each) for each in given]
    is_relocated = arguments != list(given)
    facts = [settings["headers"], *map(environment.get, _NVCC_VARIABLES)]
    if any(each.endswith("native") for each in given):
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
        code = subprocess.call([settings["ccache"], compiler, *arguments], close_fds=False)
    if code and is_relocated:
        # The link may have led to the folder of another build, which has ended meanwhile.
        os.execvp(compiler, plain)
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
