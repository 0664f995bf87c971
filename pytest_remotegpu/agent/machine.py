"""Gets a machine ready: source, interpreter, install and check."""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import shlex
import shutil
import subprocess
import sys

from .journal import Journal, Record
from .process import describe_exit, tail_of

_HOST_TROUBLE = re.compile(
    "Could not resolve host|Temporary failure in name resolution|Connection timed out"
    "|Read timed out|Connection reset|Network is unreachable"
)
# Pins the image's build of torch, so that the install cannot swap it for gigabytes of another.
_PIN_TORCH = """import importlib.metadata as m
found = {d.metadata["Name"]: d.version.partition("+")[0] for d in m.distributions()}
for name in {"torch", "torchvision", "torchaudio"} & set(found): print(f"{name}=={found[name]}")"""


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
        self.python = sys.executable
        self.environment = {**os.environ, **job["env"]}
        self.environment.pop("CONTAINER_API_KEY", None)
        self.gpus: list[list[str]] = []

    def shell(self, step: str, command: str, blames_host: bool = False, **variables: str) -> None:
        log = os.path.join(self.home, "setup.log")
        with open(log, "wb") as output:
            code = subprocess.call(
                [shutil.which("bash") or "sh", "-c", command],
                cwd=self.root,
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

    def prepare(self) -> None:
        job = self.job
        os.makedirs(self.root, exist_ok=True)
        listing = self.ask("nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader")
        self.gpus = [line.split(", ", 2) for line in listing.splitlines() if line.count(", ") > 1]
        self.journal.append("facts", root=self.root, gpus=[gpu[2] for gpu in self.gpus])
        if job["check"] is None:
            probe = os.path.join(os.path.dirname(__file__), "probe.py")
            self.shell("check", shlex.join([sys.executable, "-I", probe]), True)
        self.choose_python()
        installed = os.path.join(self.home, "installed")
        if not os.path.exists(installed):
            self.fetch()
            self.install()
            open(installed, "w").close()
        if job["check"]:
            self.shell("check", job["check"], True)

    def choose_python(self) -> None:
        wanted = self.job["python"]
        if wanted:
            name = f"python{wanted}" if re.fullmatch(r"[\d.]+", wanted) else wanted
            found = shutil.which(os.path.expanduser(name), path=self.environment.get("PATH"))
            if not found:
                text = f"This machine has no {name}. Change the `python` or `image` setting."
                raise SetupError("python", text, False)
            self.python = os.path.abspath(found)
        if self.in_place and not self.job["install"]:
            return
        folders = [os.path.join(self.home, "bin"), os.path.dirname(self.python)]
        if self.job["own_environment"]:
            from .overlay import make_overlay

            self.python = make_overlay(self.python, os.path.join(self.home, "venv"), self.ask)
            folders.insert(1, os.path.dirname(self.python))
            self.environment["VIRTUAL_ENV"] = os.path.join(self.home, "venv")
        # So that `python` and `pip` in an install command mean the Python that runs the tests.
        os.makedirs(folders[0], exist_ok=True)
        for name, arguments in (("python", ""), ("pip", "-m pip")):
            with open(os.path.join(folders[0], name), "w") as shim:
                shim.write(f'#!/bin/sh\nexec {shlex.quote(self.python)} {arguments} "$@"\n')
            os.chmod(shim.name, 0o755)
        self.environment["PATH"] = ":".join([*folders, self.environment.get("PATH", os.defpath)])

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
        if not self.in_place:
            variables.update(PIP_BREAK_SYSTEM_PACKAGES="1", PIP_ROOT_USER_ACTION="ignore")
        pins = job["keep_torch"] and self.ask(self.python, "-c", _PIN_TORCH)
        if pins:
            path = os.path.join(self.home, "constraints.txt")
            with open(path, "w") as file:
                file.write(pins)
            variables["PIP_CONSTRAINT"] = f"{self.environment.get('PIP_CONSTRAINT', '')} {path}"
        if job["install"]:
            self.journal.append("phase", name="installing")
            self.shell("install", job["install"], False, **variables)
        for module, requirement in job["needs"].items():
            find = f"import importlib.util as u; print(u.find_spec({module!r}) or '')"
            if not self.ask(self.python, "-c", find).strip():
                self.shell("install", f"pip install {shlex.quote(requirement)}", False, **variables)

    def worker_environments(self) -> list[dict[str, str]]:
        cards: list[dict[str, str]] = [{}]
        if self.job["worker_per_gpu"] and len(self.gpus) > 1:
            allowed = self.environment.get("CUDA_VISIBLE_DEVICES")
            names = allowed.split(",") if allowed else [gpu[0] for gpu in self.gpus]
            cards = [{"CUDA_VISIBLE_DEVICES": name} for name in names]
        return [
            {**self.environment, **card, "REMOTE_GPU_WORKER": str(index)}
            for index, card in enumerate(cards)
        ]

    def source_name(self, path: str) -> str | None:
        """The project's name for a measured file, which may be an installed copy."""
        path = os.path.realpath(os.path.join(self.root, self.job["cwd"], path))
        if path.startswith(self.root + "/"):
            return os.path.relpath(path, self.root)
        package_path = path.rpartition("-packages/")[2]
        for name in (package_path, f"src/{package_path}"):
            with contextlib.suppress(OSError):
                if name[0] != "/" and filecmp.cmp(path, os.path.join(self.root, name), False):
                    return name
        return path if self.in_place else None
