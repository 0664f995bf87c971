"""Gets a machine ready: source, interpreter, install, build and check."""

from __future__ import annotations

import functools
import glob
import json
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Callable

from ...protocol.events import MachineInfo, Phase
from ...protocol.journal import Journal
from ...protocol.spec import Job
from .health import Health
from .resources import limit_variables, usable_cores
from .shell import SetupError, Shell

_DESCRIBE = """import importlib.metadata as m, json, platform
found = {str(d.metadata["Name"]).lower().replace("_", "-"): d for d in [*m.distributions()][::-1]}
print(json.dumps([platform.python_version(), {name: d.version for name, d in found.items()}]))"""
_TORCH = ("torch", "torchvision", "torchaudio")
_FRAMEWORKS = re.compile("torch|triton|jax|cupy.*|warp-lang|numba")


# Without `workers`, each GPU gets one process for every so many MiB of its memory, up to a limit.
_MIB_PER_WORKER = 5500
_MOST_AUTO_WORKERS = 4


class Machine:
    # The `cache` setting supplies these.
    before_install: Callable[[], None]
    before_build: Callable[[], None]

    def __init__(self, job: Job, journal: Journal) -> None:
        self.job = job
        self.journal = journal
        self.home = job["home"]
        self.source = job["source"]
        self.in_place = "path" in self.source
        self.root = job["root"]
        self.project = os.path.normpath(os.path.join(self.root, job["project"]))
        self.python = sys.executable
        self.shell = Shell(job, journal)
        self.ask, self.environment = self.shell.ask, self.shell.environment
        self.environment.update(job["env"])
        self.install_env = dict(job["install_env"])
        self.environment.pop("CONTAINER_API_KEY", None)
        self.health = Health(job, self.shell)
        # What each worker has in its environment beyond the machine's.
        self.worker_variables: list[dict[str, str]] = []
        self.header: list[str] = []
        self.shared = self.newly_installed = False
        # What `prepare` has left to be done before pytest starts.
        self.postponed: list[Callable[[], None]] = []

    def describe(self, python: str) -> tuple[str, dict[str, str]]:
        """An interpreter's version, and those of its packages."""
        version, packages = json.loads(self.ask(python, "-c", _DESCRIBE) or '["", {}]')
        return version, packages

    def prepare(self) -> None:
        job, shell = self.job, self.shell
        os.makedirs(self.root, exist_ok=True)
        # A restarted container and a kept machine have this file, and skip the install.
        saved, uploaded = os.path.join(self.home, "prepared"), "deleted" in self.source
        if uploaded:
            (listing := threading.Thread(target=self.health.list_gpus)).start()
            from .sync import receive

            kept = receive(job, saved)
            self.header += kept.header if kept else ()
            listing.join()
        else:
            self.health.list_gpus()
        self.journal.append(
            MachineInfo(t="machine", root=self.root, gpus=[*self.health.gpus.values()])
        )
        self.newly_installed = not os.path.exists(saved)
        has_nothing_to_run = uploaded and not (self.newly_installed or job["build"])
        if uploaded and has_nothing_to_run and self.health.needs_no_repair():
            self.postponed.append(self.health.probe_driver)
        else:
            self.health.check_driver()
        self.assign_gpus()
        if not self.in_place:
            self.fit_to_hardware()
        if job["install"] or job["pythons"] or not self.in_place:
            path = self.environment.get("PATH", os.defpath)
            self.environment["PATH"] = f"{path}:{self.home}/tools/bin"
        if self.newly_installed and "clone" in self.source:
            self.journal.append(Phase(t="phase", name="cloning"))
            shell.folder = self.root
            shell.run("clone", self.source["clone"], variables={"GIT_TERMINAL_PROMPT": "0"})
        if job["own_environment"]:
            from .venv import short_temp_folder

            self.environment.setdefault("PYTEST_DEBUG_TEMPROOT", short_temp_folder(self.home))
        shell.folder = self.home
        if self.newly_installed:
            self.choose_python()
            self.fetch_tools()
        elif uploaded:
            self.use_named_python()
        if uploaded:
            from .repository import restore_repositories

            restore = functools.partial(
                restore_repositories, self.home, self.root, dict(self.environment)
            )
            if has_nothing_to_run:
                self.postponed.append(restore)
            else:
                restore()
        shell.folder = self.project if os.path.isdir(self.project) else self.root
        if job["version_env"] and not self.ask("git", "-C", shell.folder, "describe", "--tags"):
            self.install_env.update(job["version_env"])
        if job["caches"]:
            self.before_install()
        if self.newly_installed:
            if uploaded and kept:
                kept.install(self)
            else:
                self.install()
        else:
            with open(saved) as file:
                self.use_python(file.read())
            self.activate()
        if job["caches"]:
            self.before_build()
        if job["build"] and (self.newly_installed or "clone" not in self.source):
            self.journal.append(Phase(t="phase", name="building"))
            if uploaded and kept:
                kept.build(self)
            else:
                shell.run("build", job["build"], variables=self.install_env)
        with open(saved, "w") as file:
            file.write(self.python)

    def summary(self) -> list[str]:
        if self.in_place:
            return []
        version, packages = self.describe(self.python)
        facts = {"Python": version}
        facts.update((name, v) for name, v in packages.items() if _FRAMEWORKS.fullmatch(name))
        facts.update(driver=self.health.driver, CUDA=self.health.cuda)
        return [
            ", ".join(f"{name} {value}" for name, value in facts.items() if value),
            *self.header,
        ]

    def assign_gpus(self) -> None:
        job, gpus = self.job, self.health.gpus
        slots: list[dict[str, str]] = [{}]
        if job["gpus_per_worker"] and len(gpus) > job["gpus_per_worker"]:
            groups = zip(*[iter(gpus)] * job["gpus_per_worker"])
            slots = [{"CUDA_VISIBLE_DEVICES": ",".join(group)} for group in groups]
        by_memory = (gpu[1] // _MIB_PER_WORKER or 1 for gpu in gpus.values())
        by_cores = usable_cores() // len(slots) or 1
        per_gpu = job["workers"] or min(_MOST_AUTO_WORKERS, by_cores, *by_memory)
        self.worker_variables, self.shared = (slots * per_gpu)[:64], per_gpu > 1
        if self.shared:
            self.environment.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            # Workers share compiled kernels. The other frameworks have such a cache by default.
            self.environment.setdefault("JAX_COMPILATION_CACHE_DIR", self.home + "/jax-cache")

    def fit_to_hardware(self) -> None:
        environment = self.environment
        environment.update(limit_variables(len(self.worker_variables)))
        if architectures := {str(gpu[2]) for gpu in self.health.gpus.values() if gpu[2]}:
            environment["TORCH_CUDA_ARCH_LIST"] = ";".join(sorted(architectures))
            environment["CUDAARCHS"] = environment["TORCH_CUDA_ARCH_LIST"].replace(".", "")
        environment["PATH"] = environment.get("PATH", os.defpath) + ":/usr/local/cuda/bin"
        environment.update(self.job["env"])

    def use_python(self, python: str) -> None:
        """From here on, `python` and `pip` in any command mean this interpreter."""
        self.python, environment = python, self.environment
        if self.in_place and python == sys.executable and not self.job["install"]:
            return
        shims, scripts = os.path.join(self.home, "bin"), os.path.dirname(python)
        os.makedirs(shims, exist_ok=True)
        for name, arguments in (("python", ""), ("pip", "-m pip")):
            with open(os.path.join(shims, name), "w") as shim:
                shim.write(f'#!/bin/sh\nexec {shlex.quote(python)} {arguments} "$@"\n')
            os.chmod(shim.name, 0o755)
        environment["PATH"] = ":".join([shims, scripts, environment.get("PATH", os.defpath)])
        self.add_cuda_headers()

    def add_cuda_headers(self) -> None:
        """Slim images have nvcc, and the libraries' headers only in torch's own packages."""
        scripts = os.path.dirname(self.python)
        headers = glob.glob(f"{scripts}/../lib/*/site-packages/nvidia/cu[bfrs1]*/include")
        toolkit = self.environment.get("CUDA_HOME", "/usr/local/cuda")
        if headers and not os.path.exists(toolkit + "/include/cusparse.h"):
            self.environment.setdefault("CPATH", ":".join(headers))

    def which(self, command: str) -> str | None:
        return shutil.which(os.path.expanduser(command), path=self.environment.get("PATH"))

    def use_named_python(self) -> None:
        job = self.job
        python = self.which(job["python"] or sys.executable)
        if not python:
            text = f"This machine has no {job['python']}. Change the `python` or `image` setting."
            raise SetupError("python", text, False)
        self.use_python(os.path.abspath(python))
        if job["python"] and not job["environment"]:
            self.activate()

    def choose_python(self) -> None:
        job, folder = self.job, os.path.join(self.home, "venv")
        self.use_named_python()
        if job["own_environment"]:
            from .venv import make_layered_venv

            self.use_python(make_layered_venv(self.python, folder + "-on-host", self.ask))
        wanted = tuple(f"{version}." for version in job["pythons"])
        if wanted and not f"{self.describe(self.python)[0]}.".startswith(wanted):
            others = filter(None, (self.which(f"python{version}") for version in job["pythons"]))
            # Some Pythons come without pip, and only uv can then make an environment with it.
            for other in others:
                self.ask(other, "-m", "venv", "--clear", folder)
                if os.path.exists(folder + "/bin/pip"):
                    break
            else:
                self.need_uv()
                self.shell.run(
                    "python", f"uv venv --clear --seed -p {wanted[0][:-1]} {shlex.quote(folder)}"
                )
            self.use_python(folder + "/bin/python")

    def pip_install(self, requirement: str) -> None:
        has_pip = self.ask(self.python, "-m", "pip", "--version")
        if not has_pip:
            self.need_uv()
        tool = "pip install" if has_pip else f"uv pip install -p {shlex.quote(self.python)}"
        self.shell.run("install", f"{tool} {shlex.quote(requirement)}", variables=self.install_env)

    def need_uv(self) -> None:
        if not self.which("uv"):
            tools = os.path.join(self.home, "tools")
            self.shell.run("install", f"pip install -q --target {shlex.quote(tools)} uv")

    def fetch_tools(self) -> None:
        job = self.job
        if job["install"]:
            self.journal.append(Phase(t="phase", name="installing"))
        if re.search(r"(^|[\s;&(])uv\s", f"{job['tools']} {job['install']}"):
            self.need_uv()
        if job["tools"]:
            self.shell.run("install", job["tools"])

    def activate(self) -> None:
        if self.job["activate"] is not None:
            from .activation import activate

            activate(self.shell, self.python, self.job["activate"])

    def install(self) -> None:
        job = self.job
        variables = dict(self.install_env)
        if job["keep_torch"]:
            # Otherwise a dependency could swap the image's build for gigabytes of another.
            packages = self.describe(self.python)[1]
            with open(os.path.join(self.home, "constraints.txt"), "w") as file:
                for name in packages.keys() & _TORCH:
                    print(f"{name}=={packages[name].partition('+')[0]}", file=file)
            variables["PIP_CONSTRAINT"] = (
                f"{self.environment.get('PIP_CONSTRAINT', '')} {file.name}"
            )
        if job["install"]:
            makes_environment = job["environment"] or job["install"].startswith("uv sync")
            if makes_environment:
                variables["UV_PYTHON"] = self.python
            if not self.install_with_uv(variables):
                self.shell.run("install", job["install"], variables=variables)
            # The user's own command may have made a `.venv`, here or at a workspace's root.
            folder = self.project
            while folder.startswith(self.root) and (makes_environment or not job["python"]):
                python = os.path.join(folder, job["environment"] or ".venv", "bin/python")
                if os.path.exists(python):
                    self.use_python(os.path.normpath(python))
                    self.activate()
                    break
                folder = os.path.dirname(folder)
            self.add_cuda_headers()
        if job["needs"]:
            packages = self.describe(self.python)[1]
            for name, oldest in job["needs"].items():
                if name not in packages:
                    self.pip_install(f"{name}>={oldest}")

    def install_with_uv(self, variables: dict[str, str]) -> bool:
        """Whether that worked. It is not tried if pip has an index, which uv would ignore."""
        if not (self.job["uv_install"] and self.which("uv")):
            return False
        if re.search(
            "(index|links)[^=]*='[^']", self.ask(self.python, "-m", "pip", "config", "list")
        ):
            return False
        constraints = variables.get("PIP_CONSTRAINT", "").strip()
        chosen = {
            "UV_PYTHON": self.python,
            **({"UV_CONSTRAINT": constraints} if constraints else {}),
        }
        try:
            self.shell.run("install", self.job["uv_install"], variables={**variables, **chosen})
        except SetupError as error:
            # pip is more forgiving of a project, but would stall on this host too.
            if error.args[2]:
                raise
            return False
        return True
