"""A simulated machine's image with real parts: uv, pip, NumPy, torch and the CUDA toolkit."""

import os
import shlex
import subprocess

from scripts.compare_suites import uv
from tests.harness import SCRIPTS
from tests.simulators.vast import Image

# The toolkit's parts, as extras of NVIDIA's package. Vast's slim images have only the first.
COMPILER = "nvcc,nvvm,crt,cccl,cudart,culibos"
LIBRARIES = "cublas,cusparse,cusolver,curand,cufft,nvjitlink,nvrtc"


def install_toolkit(folder, parts):
    """Returns the toolkit's home, laid out as /usr/local/cuda is."""
    uv("pip", "install", "--target", folder, f"cuda-toolkit[{parts}]==13.0.*")
    home = folder / "nvidia" / "cu13"
    (home / "lib64").symlink_to("lib")
    for library in list(home.glob("lib/*.so.*")):
        for_the_linker = library.with_name(library.name.partition(".so.")[0] + ".so")
        if not for_the_linker.exists():
            for_the_linker.symlink_to(library.name)
    return home


class LibraryImage(Image):
    """Its packages are really installed, so that installers see them."""

    def __init__(self, folder, torch, python, is_slim):
        """`torch` is arguments of `uv pip install`, or empty. `python` is a version, or empty."""
        found = python and _ask_uv("python", "find", "--system", python)
        super().__init__(folder, packages=(), offline=False, python=found or None)
        self._packages = ("uv", "pip", "setuptools", "wheel", "numpy", *shlex.split(torch))
        parts = COMPILER if is_slim else f"{COMPILER},{LIBRARIES}"
        self._toolkit = install_toolkit(self.folder / "toolkit", parts)

    def container(self, *args, **options):
        made = super().container(*args, **options)
        uv("pip", "install", "-p", made.python, *self._packages)
        for environment in (made.env, made.login_env):
            environment.update(
                CUDA_HOME=str(self._toolkit),
                PATH=f"{environment['PATH']}:{self._toolkit}/bin",
                UV_CACHE_DIR=_ask_uv("cache", "dir"),
                # If pip had an index of its own, it would be used in uv's place.
                PIP_CONFIG_FILE=os.devnull,
                PIP_FIND_LINKS="",
            )
        return made


def _ask_uv(*args):
    return subprocess.check_output([SCRIPTS / "uv", *args], text=True).strip()
