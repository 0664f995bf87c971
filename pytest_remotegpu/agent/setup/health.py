"""Lists a machine's GPUs, and checks that they work: at the start, and again between tests."""

from __future__ import annotations

import os
import re
import shlex
import sys
import threading
import time
from typing import Any

from ...protocol.events import Phase
from ...protocol.spec import Job
from .probe import CPU_ONLY
from .shell import SetupError, Shell

_PROBE = os.path.join(os.path.dirname(__file__), "probe.py")
_PATIENCE_S = 300
_ROUTINE_S = 10


def _number(text: str) -> float:
    return float((re.findall(r"\d+\.?\d*", text) or [0])[0])


class Health:
    def __init__(self, job: Job, shell: Shell) -> None:
        self.job = job
        self.shell = shell
        self.lock = threading.Lock()
        self.checked_at = time.monotonic()
        self.cuda = self.driver = self.first_answer = ""
        # By its name in CUDA_VISIBLE_DEVICES: each GPU's model, MiB and compute capability.
        self.gpus: dict[str, list[Any]] = {}

    def list_gpus(self) -> None:
        shell = self.shell
        query = "--query-gpu=name,memory.total,driver_version,uuid"
        # Older drivers refuse the last field.
        listing = shell.ask("nvidia-smi", query + ",compute_cap", "--format=csv,noheader")
        listing = listing or shell.ask("nvidia-smi", query, "--format=csv,noheader")
        rows = [[*line.split(", "), "", "", "", ""] for line in listing.splitlines()]
        visible = shell.environment.get("CUDA_VISIBLE_DEVICES")
        names = map(str, range(len(rows))) if visible is None else visible.split(",")
        for name in filter(None, names) if rows else ():
            named = (r for n, r in enumerate(rows) if name == str(n) or r[3].startswith(name))
            model, memory, self.driver, _, capability, *_ = next(named, rows[0])
            self.gpus[name] = [model, int(_number(memory)), _number(capability)]

    def probe(self, step: str, mode: str) -> str:
        command = shlex.join([sys.executable, "-ISB", _PROBE, mode])
        return self.shell.run(step, command, True, _PATIENCE_S).rpartition("\n")[2]

    def check_driver(self) -> None:
        if self.job["check"] is None:
            try:
                self.probe_driver()
            except SetupError as error:
                if not re.search("CUDA error 80[34]", error.args[1]):
                    raise
                self.prefer_host_driver()
                self.probe_driver()
            else:
                if self.job["keep"]:
                    open(self.shell.home + "/driver-works", "w").close()

    def needs_no_repair(self) -> bool:
        """Whether an earlier run's check has passed with the environment as it is."""
        return self.job["check"] is None and os.path.exists(self.shell.home + "/driver-works")

    def probe_driver(self) -> None:
        self.first_answer = self.probe("check", "first")
        self.cuda = self.first_answer.split()[-1]

    def prefer_host_driver(self) -> None:
        """The container may put the image's newer libcuda first, which GeForce GPUs refuse.

        Only the driver's libraries are moved ahead, or the system's NCCL would replace torch's.
        """
        folder, environment = self.shell.home + "/driver", self.shell.environment
        os.makedirs(folder, exist_ok=True)
        libraries = self.shell.ask("ldconfig", "-p")
        for name, path in re.findall(r"(lib(?:cuda\.|nvidia-)\S+) .*64.* => (.*)", libraries):
            if "/compat/" not in path and not os.path.lexists(f"{folder}/{name}"):
                os.symlink(path, f"{folder}/{name}")
        others = environment.get("LD_LIBRARY_PATH")
        environment["LD_LIBRARY_PATH"] = f"{folder}:{others}" if others else folder

    def check_project(self, python: str) -> None:
        job, passed = self.job, os.path.join(self.shell.home, "checked")
        if job["check"] != "":
            self.shell.journal.append(Phase(t="phase", name="checking"))
        if job["check"]:
            self.shell.run("check", job["check"], True)
        elif job["check"] is None and job["frameworks"] and not os.path.exists(passed):
            # As a script, its folder would be on `sys.path` and shadow the framework's modules.
            run = f"import runpy; runpy.run_path({_PROBE!r}, {{}}, '__main__')"
            command = shlex.join([python, "-c", run, "frameworks", *job["frameworks"]])
            try:
                self.shell.run("framework", command, True, _PATIENCE_S)
            except SetupError as error:
                text = error.args[1].replace(command, "(a sum on the GPU)")
                raise SetupError("framework", text, not text.endswith(f" {CPU_ONLY}.")) from None
            open(passed, "w").close()

    def recheck(self, thorough: bool) -> None:
        """Raises if a GPU has dropped out, before any test is blamed or skipped for it."""
        with self.lock:
            if self.job["check"] is None:
                answer = self.probe("gpu", "again" if thorough else "present")
                if answer not in ("", self.first_answer):
                    raise SetupError("gpu", "A GPU has disappeared.", True)
            elif self.job["check"] and thorough:
                self.shell.run("gpu", self.job["check"], True, _PATIENCE_S)
            self.checked_at = time.monotonic()

    def routine(self) -> None:
        """A periodic check, since tests that fall back to the CPU would pass without a GPU."""
        if time.monotonic() > self.checked_at + _ROUTINE_S:
            self.recheck(False)
