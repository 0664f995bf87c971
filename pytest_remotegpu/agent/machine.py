"""Gets a machine ready: source, interpreter, install, build and check."""

from __future__ import annotations

import contextlib
import filecmp
import glob
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

from .journal import Journal, Record
from .process import describe_exit, tail_of
from .resources import limit_variables

_HOST_TROUBLE = re.compile(
    "Could not resolve host|Temporary failure in name resolution|Connection timed out"
    "|Read timed out|Connection reset|Network is unreachable"
)
_DESCRIBE = """import importlib.metadata as m, json, platform
found = {str(d.metadata["Name"]).lower().replace("_", "-"): d for d in [*m.distributions()][::-1]}
print(json.dumps([platform.python_version(), {name: d.version for name, d in found.items()}]))"""
_TORCH = ("torch", "torchvision", "torchaudio")
_FRAMEWORKS = re.compile("torch|triton|jax|cupy.*|warp-lang|numba")


class SetupError(Exception):
    """Its arguments: the step, its output, and whether another host might do better."""


class Machine:
    def __init__(self, job: Record, journal: Journal) -> None:
        self.job = job
        self.journal = journal
        self.home = job["home"]
        self.source = job["source"]
        self.in_place = "path" in self.source
        root = self.source.get("path") or os.path.join(self.home, "project", self.source["name"])
        self.root = job["root"] = os.path.realpath(root)
        self.project = os.path.normpath(os.path.join(self.root, job["project"]))
        self.python = sys.executable
        self.environment = {**os.environ, **job["env"]}
        self.environment.pop("CONTAINER_API_KEY", None)
        self.cards: list[dict[str, str]] = [{}]
        self.summary = ""

    def shell(self, step: str, command: str, blames_host: bool = False, **variables: str) -> None:
        log = os.path.join(self.home, "setup.log")
        with open(log, "wb") as output:
            code = subprocess.call(
                [shutil.which("bash") or "sh", "-c", command],
                cwd=self.project if step != "clone" and os.path.isdir(self.project) else self.root,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if code:
            text = f"$ {command}\n{tail_of(log).rstrip()}\nThe command {describe_exit(code)}."
            raise SetupError(step, text, blames_host or bool(_HOST_TROUBLE.search(text)))

    def ask(self, *command: str) -> str:
        """The output of a command that may be missing or fail."""
        try:
            return subprocess.check_output(
                command,
                cwd=self.home,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=60,
                text=True,
            )
        except (OSError, subprocess.SubprocessError):
            return ""

    def ask_gpus(self, field: str) -> list[str]:
        return self.ask("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines()

    def describe(self, python: str) -> tuple[str, dict[str, str]]:
        """An interpreter's version, and those of its packages."""
        version, packages = json.loads(self.ask(python, "-c", _DESCRIBE) or '["", {}]')
        return version, packages

    def prepare(self) -> None:
        job = self.job
        os.makedirs(self.root, exist_ok=True)
        gpus = self.ask_gpus("name")
        self.journal.append("facts", root=self.root, gpus=gpus)
        probe = [sys.executable, "-I", os.path.join(os.path.dirname(__file__), "probe.py")]
        if job["check"] is None:
            self.shell("check", shlex.join(probe), True)
        if not self.in_place:
            self.fit_to_hardware(len(gpus))
        # After a container restart, what was done stays done.
        saved = os.path.join(self.home, "prepared")
        if os.path.exists(saved):
            with open(saved) as file:
                self.use_python(file.read())
        else:
            self.fetch()
            self.choose_python()
            self.install()
            if job["build"]:
                self.journal.append("phase", name="building")
                self.shell("build", job["build"], False, **job["install_env"])
            with open(saved, "w") as file:
                file.write(self.python)
        if job["check"]:
            self.shell("check", job["check"], True)
        if not self.in_place:
            version, packages = self.describe(self.python)
            facts = {"Python": version}
            facts.update((name, v) for name, v in packages.items() if _FRAMEWORKS.fullmatch(name))
            facts["driver"] = "".join(self.ask_gpus("driver_version")[:1])
            facts["CUDA"] = self.ask(*probe, "version").strip()
            self.summary = ", ".join(f"{name} {value}" for name, value in facts.items() if value)

    def fit_to_hardware(self, gpus: int) -> None:
        environment = self.environment
        if self.job["worker_per_gpu"] and gpus > 1:
            allowed = environment.get("CUDA_VISIBLE_DEVICES")
            names = allowed.split(",") if allowed else map(str, range(gpus))
            self.cards = [{"CUDA_VISIBLE_DEVICES": name} for name in names]
        environment.update(limit_variables(len(self.cards)))
        if architectures := set(self.ask_gpus("compute_cap")):
            environment["TORCH_CUDA_ARCH_LIST"] = ";".join(sorted(architectures))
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
        # Slim images have nvcc, and the libraries' headers only in torch's own packages.
        headers = glob.glob(f"{scripts}/../lib/*/site-packages/nvidia/cu[bfrs]*/include")
        if headers and not os.path.exists("/usr/local/cuda/include/cusparse.h"):
            environment.setdefault("CPATH", ":".join(headers))

    def which(self, command: str) -> str | None:
        return shutil.which(os.path.expanduser(command), path=self.environment.get("PATH"))

    def choose_python(self) -> None:
        job, folder = self.job, os.path.join(self.home, "venv")
        python = self.which(job["python"] or sys.executable)
        if not python:
            text = f"This machine has no {job['python']}. Change the `python` or `image` setting."
            raise SetupError("python", text, False)
        self.use_python(os.path.abspath(python))
        if job["own_environment"]:
            from .overlay import make_overlay

            # So that the tests' `tmp_path` folders go when we do.
            self.environment.setdefault("PYTEST_DEBUG_TEMPROOT", self.home)
            self.use_python(make_overlay(self.python, folder + "-on-host", self.ask))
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
                self.shell(
                    "python", f"uv venv --clear --seed -p {wanted[0][:-1]} {shlex.quote(folder)}"
                )
            self.use_python(folder + "/bin/python")

    def pip_install(self, requirement: str) -> None:
        has_pip = self.ask(self.python, "-m", "pip", "--version")
        if not has_pip:
            self.need_uv()
        tool = "pip install" if has_pip else f"uv pip install -p {shlex.quote(self.python)}"
        self.shell(
            "install", f"{tool} {shlex.quote(requirement)}", False, **self.job["install_env"]
        )

    def need_uv(self) -> None:
        if not self.which("uv"):
            tools = os.path.join(self.home, "tools")
            self.shell("install", f"pip install -q --target {shlex.quote(tools)} uv")
            self.environment["PATH"] += f":{tools}/bin"

    def fetch(self) -> None:
        if "repo" in self.source:
            self.journal.append("phase", name="cloning")
            repo, commit = shlex.quote(self.source["repo"]), self.source["commit"]
            self.shell(
                "clone",
                "{ command -v git >/dev/null || { apt-get update && apt-get install -y git; }; }"
                f" && git init -q && git config remote.origin.url {repo}"
                f" && {{ git fetch -q --depth 1 origin {commit}"
                " || git fetch -q origin '+refs/*:refs/remotes/origin/*'; }"
                f" && git checkout -qf {commit} && git submodule update -q --init --recursive",
                GIT_TERMINAL_PROMPT="0",
            )
        elif not self.in_place:
            from .upload import unpack

            unpack(self.home, self.root)

    def install(self) -> None:
        job = self.job
        variables = dict(job["install_env"])
        if job["keep_torch"]:
            # Or the install might swap the image's build for gigabytes of another.
            packages = self.describe(self.python)[1]
            with open(os.path.join(self.home, "constraints.txt"), "w") as file:
                for name in packages.keys() & _TORCH:
                    print(f"{name}=={packages[name].partition('+')[0]}", file=file)
            variables["PIP_CONSTRAINT"] = (
                f"{self.environment.get('PIP_CONSTRAINT', '')} {file.name}"
            )
        if job["install"]:
            self.journal.append("phase", name="installing")
            if re.search(r"(^|[\s;&(])uv\s", job["install"]):
                self.need_uv()
            locked = job["install"].startswith("uv sync")
            if locked:
                variables["UV_PYTHON"] = self.python
            self.shell("install", job["install"], False, **variables)
            folder = self.project
            while folder.startswith(self.root) and (locked or not job["python"]):
                if os.path.exists(folder + "/.venv/bin/python"):
                    self.use_python(folder + "/.venv/bin/python")
                    break
                folder = os.path.dirname(folder)
        if job["needs"]:
            packages = self.describe(self.python)[1]
            for name, oldest in job["needs"].items():
                if name not in packages:
                    self.pip_install(f"{name}>={oldest}")

    def worker_environments(self) -> list[dict[str, str]]:
        return [
            {**self.environment, **card, "REMOTE_GPU_WORKER": str(index)}
            for index, card in enumerate(self.cards)
        ]

    def source_name(self, path: str) -> str | None:
        """The project's name for a measured file, which may be an installed copy."""
        path = os.path.realpath(os.path.join(self.root, self.job["cwd"], path))
        package_path = path.rpartition("-packages/")[2]
        if package_path == path:
            return os.path.relpath(path, self.root) if path.startswith(self.root + "/") else None
        for folder in (self.project, self.project + "/src"):
            with contextlib.suppress(OSError):
                if filecmp.cmp(path, os.path.join(folder, package_path), False):
                    return os.path.relpath(os.path.join(folder, package_path), self.root)
        return None
