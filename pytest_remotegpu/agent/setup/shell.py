"""Runs the commands that set a machine up."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import time

from ...protocol.events import SetupLog, SetupProgress
from ...protocol.journal import Journal
from ...protocol.runner import describe_exit
from ...protocol.spec import Job
from ..daemon.process import descendants, tail_of

# A command is at work if it uses 1% of a core, which is a clock tick a second, or writes this much.
_BYTES_PER_TICK = 100_000
_LONGEST_LINE = 1000


class SetupError(Exception):
    """Its arguments: the step, its output, and whether the host is known to be at fault."""


def _work_done(pid: int) -> int:
    """The CPU time and the writes of a process and all that it has started, in clock ticks."""
    total = 0
    for each, fields in descendants({pid}).items():
        total += sum(map(int, fields[11:15]))
        with contextlib.suppress(OSError), open(f"/proc/{each}/io") as file:
            total += int(file.read().split()[3]) // _BYTES_PER_TICK
    return total


class Shell:
    def __init__(self, job: Job, journal: Journal) -> None:
        self.job = job
        self.home = self.folder = job["home"]
        self.journal = journal
        self.environment = dict(os.environ)
        # The command waits for another machine, so it has not stalled.
        self.is_waiting = False

    def run(
        self,
        step: str,
        command: str,
        blames_host: bool = False,
        timeout: float | None = None,
        variables: dict[str, str] | None = None,
    ) -> str:
        """Returns the end of its output. The checks set `blames_host`, and report no progress."""
        log = os.path.join(self.home, "setup.log")
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [shutil.which("bash") or "sh", "-c", command],
                cwd=self.folder if os.path.isdir(self.folder) else self.home,
                env={**self.environment, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        with contextlib.suppress(subprocess.TimeoutExpired):
            if blames_host:
                process.wait(timeout)
            else:
                self._follow(process, log)
        code = process.returncode
        process.kill()
        printed = tail_of(log).rstrip()
        text = f"$ {command}\n{printed}"
        if self.job["setup_logs"] and step != "gpu":
            self.journal.append(SetupLog(t="log", step=step, text=text))
        if code != 0:
            text += f"\nThe command {describe_exit(code) if code else 'made no progress'}."
            raise SetupError(step, text, blames_host or not code)
        return printed

    def _follow(self, process: subprocess.Popen[bytes], log: str) -> None:
        """Journals a command's output until it ends, or stalls."""
        job, partial = self.job, ""
        since, work = time.monotonic(), 0
        with open(log, errors="replace") as file:
            while process.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10 if "clone" in job["source"] else 0.5)
                # Whole lines only, so that the controller can mask secrets.
                lines, _, partial = (partial + file.read()).rpartition("\n")
                if lines := lines.rstrip():
                    since = time.monotonic()
                    text = lines.rpartition("\n")[2][:_LONGEST_LINE]
                    if job["setup_output"] and self.journal.output_left > 0:
                        text = self.journal.fit(lines)
                    self.journal.append(SetupProgress(t="progress", text=text))
                elif self.is_waiting:
                    since = time.monotonic()
                elif job["stall_timeout"] and time.monotonic() > since + job["stall_timeout"]:
                    before, work, since = work, _work_done(process.pid), time.monotonic()
                    if abs(work - before) < job["stall_timeout"]:
                        return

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
