"""Runs the commands that set a machine up."""

from __future__ import annotations

import os
import re
import shutil
import subprocess

from ...protocol.events import SetupLog
from ...protocol.journal import Journal
from ...protocol.runner import describe_exit
from ..daemon.process import tail_of

_HOST_TROUBLE = re.compile(
    "Could not resolve host|Temporary failure in name resolution|Connection timed out"
    "|Read timed out|Connection reset|Network is unreachable"
)


class SetupError(Exception):
    """Its arguments: the step, its output, and whether another host might do better."""


class Shell:
    def __init__(self, home: str, journal: Journal, show_logs: bool) -> None:
        self.home = self.folder = home
        self.journal = journal
        self.show_logs = show_logs
        self.environment = dict(os.environ)

    def run(
        self,
        step: str,
        command: str,
        blames_host: bool = False,
        timeout: float | None = None,
        variables: dict[str, str] | None = None,
    ) -> str:
        """Returns the end of its output."""
        log = os.path.join(self.home, "setup.log")
        with open(log, "wb") as output:
            try:
                code = subprocess.call(
                    [shutil.which("bash") or "sh", "-c", command],
                    cwd=self.folder if os.path.isdir(self.folder) else self.home,
                    env={**self.environment, **(variables or {})},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=timeout,
                )
                ending = code and describe_exit(code)
            except subprocess.TimeoutExpired:
                ending = "hung"
        printed = tail_of(log).rstrip()
        text = f"$ {command}\n{printed}"
        if self.show_logs and step != "gpu":
            self.journal.append(SetupLog(t="log", step=step, text=text))
        if ending:
            text += f"\nThe command {ending}."
            raise SetupError(step, text, blames_host or bool(_HOST_TROUBLE.search(text)))
        return printed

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
