"""The "image" of a simulated machine: a Python without this plugin, and a stand-in GPU.

It is built with no network, from the distributions of the running environment.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import uuid
import venv
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tests.simulators.processes import write_script

STANDINS = Path(__file__).with_name("standins")
SYSTEM_PATH = "/usr/bin:/bin"
NETWORK_VARIABLES = re.compile(
    r"PIP_.*|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|GIT_SSL_CAINFO|(?i:(https?|no)_proxy)"
)


@dataclass(frozen=True)
class Gpu:
    name: str = "NVIDIA GeForce RTX 4090"
    memory_mib: int = 24564
    driver_version: str = "570.86.10"
    compute_cap: str = "8.9"


@dataclass(frozen=True)
class Container:
    """One machine's files. `login_env` is `env` without the image's Python on the PATH."""

    home: Path
    python: Path
    pid1: Path  # What its processes get when they open something under /proc/1/.
    env: dict
    login_env: dict


class Image:
    """Several images, and several processes, may share one `folder`."""

    def __init__(
        self,
        folder,
        packages=("pytest", "pip", "setuptools"),
        offline=True,
        find_links=None,
        python=None,
    ):
        """Another `python` than the running one gets only its own pip, and none of `packages`."""
        self.python = python
        self.folder = Path(folder).absolute()
        self.offline = offline
        self.find_links = find_links
        distributions = _with_requirements(() if python else packages)
        self._scripts = [
            entry
            for distribution in distributions.values()
            for entry in distribution.entry_points.select(group="console_scripts")
        ]
        releases = sorted((name, found.version) for name, found in distributions.items())
        digest = hashlib.sha256(repr((sys.prefix, releases)).encode()).hexdigest()[:12]
        self.site_packages = _build_once(
            self.folder / f"packages-{digest}", lambda into: _link(distributions.values(), into)
        )
        self._libraries = _build_once(self.folder / "lib", _compile_libraries)

    def container(self, folder, gpus=None, bad_gpu=False, clock_offset=0):
        """Lay out a machine in `folder`, with one RTX 4090 unless `gpus` lists others."""
        folder = Path(folder).absolute()
        gpus = [Gpu()] if gpus is None else gpus
        home, tools, pid1 = folder / "home", folder / "bin", folder / "pid1"
        for path in (home / "tmp", tools, pid1 / "fd"):
            path.mkdir(parents=True)
        python = self._make_venv(folder / "venv", clock_offset)
        _write_nvidia_smi(tools, gpus)
        # A Python built as a shared library may need the host's path to start.
        libraries = filter(None, [str(self._libraries), os.environ.get("LD_LIBRARY_PATH")])
        preload = self._libraries / "libpid1.so"
        login_env = {
            **self._pip_settings(),
            "HOME": str(home),
            "TMPDIR": str(home / "tmp"),
            "PATH": f"{tools}:{SYSTEM_PATH}",
            "LD_LIBRARY_PATH": ":".join(libraries),
            # LD_PRELOAD cannot hold a space; a bare name is looked up on LD_LIBRARY_PATH.
            "LD_PRELOAD": preload.name if " " in str(preload) else str(preload),
            "SIMULATED_PID1": str(pid1),
            "SIMULATED_GPU_COUNT": str(len(gpus)),
            "SIMULATED_CAPABILITY": gpus[0].compute_cap if gpus else "",
            "SIMULATED_BAD_GPU": str(int(bad_gpu)),
        }
        env = {**login_env, "PATH": f"{python.parent}:{login_env['PATH']}"}
        return Container(home, python, pid1, env, login_env)

    def put_compat_driver_first(self, container):
        """As NVIDIA's container toolkit does for an old host: a libcuda that its card refuses."""
        compat, host = self._compat_library / "compat", self._libraries
        cache = "".join(
            f"\tlibcuda.so.1 (libc6,x86-64) => {p}/libcuda.so.1\n" for p in (compat, host)
        )
        tools = container.home.parent / "bin"
        write_script(tools / "ldconfig", f"#!/bin/sh\nprintf %s {shlex.quote(cache)}\n")
        for env in (container.env, container.login_env):
            env["LD_LIBRARY_PATH"] = f"{compat}:{env['LD_LIBRARY_PATH']}"

    @property
    def _compat_library(self):
        return _build_once(self.folder / "lib-compat", _compile_compat_library)

    def _pip_settings(self):
        if self.offline:
            # pip stores this value in `build_isolation`, so "0" is what turns isolation off.
            settings = {
                "PIP_NO_BUILD_ISOLATION": "0",
                "PIP_NO_INDEX": "1",
                "PIP_CONFIG_FILE": os.devnull,
            }
        else:
            settings = {k: v for k, v in os.environ.items() if NETWORK_VARIABLES.fullmatch(k)}
        if self.find_links:
            settings["PIP_FIND_LINKS"] = str(Path(self.find_links).absolute())
        # The Python in /usr/bin is the test machine's own: nothing may install there.
        return {**settings, "PIP_REQUIRE_VIRTUALENV": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    def _make_venv(self, root, clock_offset):
        if self.python:
            subprocess.run([self.python, "-m", "venv", root], check=True)
        else:
            venv.create(root, symlinks=True)
        python = root / "bin" / "python"
        (site,) = root.glob("lib/*/site-packages")
        start_up = [f"import site; site.addsitedir({str(self.site_packages)!r})"]
        if clock_offset:
            shutil.copy(STANDINS / "wrong_clock.py", site / "_wrong_clock.py")
            start_up.append(f"import _wrong_clock; _wrong_clock.shift({clock_offset!r})")
        (site / "image.pth").write_text("\n".join(start_up) + "\n")
        for entry in self._scripts:
            # Valid as both sh and Python, because a path can be too long for a #! line.
            write_script(
                root / "bin" / entry.name,
                f"#!/bin/sh\n'''exec' {shlex.quote(str(python))} \"$0\" \"$@\"\n' '''\n"
                f"import sys\nimport {entry.module} as module\nsys.exit(module.{entry.attr}())\n",
            )
        return python


def _with_requirements(names):
    found = {}
    wanted = [(name, True) for name in names]
    for name, required in wanted:
        name = re.sub(r"[-_.]+", "-", name).lower()
        if name in found:
            continue
        try:
            found[name] = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            if required:
                raise
            continue
        for requirement in found[name].requires or ():
            specifier, _, marker = requirement.partition(";")
            # The installer has evaluated the markers: what it left out is not needed here.
            if "extra" not in marker:
                wanted.append((re.match(r"[\w.-]+", specifier)[0], not marker))
    return found


def _link(distributions, into):
    for distribution in distributions:
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (into / name).is_symlink():
                (into / name).symlink_to(distribution.locate_file(name))


def _compile_libraries(into):
    for source, library in (("libcuda.c", "libcuda.so.1"), ("pid1.c", "libpid1.so")):
        command = ["cc", "-shared", "-fPIC", "-o", into / library, STANDINS / source, "-ldl"]
        subprocess.run(command, check=True)


def _compile_compat_library(into):
    (into / "compat").mkdir()
    library = into / "compat" / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-DCOMPAT", "-o", library, STANDINS / "libcuda.c", "-ldl"]
    subprocess.run(command, check=True)


def _build_once(target, build):
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=target.parent))
        try:
            build(draft)
            draft.rename(target)
        except OSError:
            if not target.exists():  # Otherwise another process finished first.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return target


def _write_nvidia_smi(tools, gpus):
    rows = [
        {
            "index": index,
            "name": gpu.name,
            "uuid": f"GPU-{uuid.uuid4()}",
            "memory.total": gpu.memory_mib,
            "driver_version": gpu.driver_version,
            "compute_cap": gpu.compute_cap,
        }
        for index, gpu in enumerate(gpus)
    ]
    command = [sys.executable, "-I", "-S", str(STANDINS / "nvidia_smi.py"), json.dumps(rows)]
    write_script(tools / "nvidia-smi", f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
