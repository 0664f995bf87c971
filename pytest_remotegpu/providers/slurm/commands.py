"""Runs Slurm's programs, here or on a login node, in an environment that we control."""

from __future__ import annotations

import functools
import re
import shlex
import subprocess
from collections.abc import Callable, Sequence

from ...errors import KeyRefused, ProviderError, UsageError
from ...processes import OUT_OF_REACH_OF_CTRL_C
from ...text import one_line
from ..ssh import SSH, SharedLogin, ssh_arguments

# Slurm's programs see only these variables. sbatch would copy a secret such as SLURM_JWT into the
# job, and one such as SQUEUE_PARTITION would hide our jobs from the listing.
_KEPT = (
    *("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS"),
    "SLURM_SACK_SOCKET",
    *("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION"),
)
_CLEAN = "env -i SLURM_TIME_FORMAT=%s " + " ".join(f'${{{v}+"{v}=${v}"}}' for v in _KEPT)
# Many sites put Slurm on the PATH of login shells only.
_FIND_SLURM = "command -v squeue >/dev/null || . /etc/profile </dev/null >/dev/null 2>&1"
# Marks the start of a command's output, since a login's start-up files may print too.
_MARKER = "REMOTEGPU-SLURM"
_NOT_FOUND = 127
_TIMEOUT_S = 120
_NO_LOGIN = re.compile("Permission denied|Host key verification failed")
_NO_ANSWER = re.compile(
    "Unable to contact|timed out|Zero Bytes|Connection (reset|refused|closed)|Communication"
    "|Unexpected (missing socket|message)|standby mode|temporarily",
    re.IGNORECASE,
)
# Stands for the user's id on the computer where the command runs.
OWN_JOBS = "--user=$(id -u)"


class Refused(ProviderError):
    """Slurm has rejected the request, as opposed to not answering."""


def _word(word: str) -> str:
    return word if word is OWN_JOBS else shlex.quote(word)


class Commands:
    def __init__(self, login: str | None, debug: Callable[[str], None]) -> None:
        self._login = login
        self._destination = ssh_arguments(login) if login else []
        self._debug = debug

    @functools.cached_property
    def _shared_login(self) -> SharedLogin:
        return SharedLogin(self._destination)

    def _shell(self, script: str, share_login: bool = False) -> list[str]:
        if self._login:
            options = self._shared_login.options if share_login else []
            remote = shlex.join(["/bin/bash", "-c", f"{_FIND_SLURM}; {script}"])
            return [*SSH, *options, *self._destination, remote]
        return ["/bin/sh", "-c", script]

    def pipe(self, command: Sequence[str]) -> list[str]:
        """A command line for a link, which gets a login of its own so that it can reconnect."""
        return self._shell(f"exec {_CLEAN} {shlex.join(command)}")

    def run(self, *commands: Sequence[str], stdin: str = "") -> list[str]:
        """Runs the commands until one fails, and returns the lines that they print."""
        lines = [" ".join(map(_word, command)) for command in commands]
        script = " && ".join([f"echo {_MARKER}", *(f"{_CLEAN} {line}" for line in lines)])
        program = commands[0][0]
        try:
            # Ctrl-C must not end the command that cleans up after it.
            done: subprocess.CompletedProcess[bytes] = subprocess.run(
                self._shell(script, share_login=True),
                input=stdin.encode(),
                capture_output=True,
                timeout=_TIMEOUT_S,
                **OUT_OF_REACH_OF_CTRL_C,
            )
        except subprocess.TimeoutExpired:
            raise ProviderError(f"{program} gave no answer in {_TIMEOUT_S} s") from None
        except FileNotFoundError:
            needed = "the OpenSSH client. Install it" if self._login else "a login node in `hosts`"
            raise UsageError(f"Provider slurm needs {needed}.") from None
        _, began, output = done.stdout.decode(errors="replace").partition(f"{_MARKER}\n")
        errors = one_line(" ".join(done.stderr.decode(errors="replace").splitlines()[-4:]))
        self._debug(one_line(f"{' && '.join(lines)} -> {done.returncode} {output} {errors}", 2000))
        if done.returncode or not began:
            raise self._failure(program, done.returncode, bool(began), errors)
        return output.splitlines()

    def _failure(self, program: str, code: int, began: bool, errors: str) -> Exception:
        if not began and self._login:
            kind = KeyRefused if _NO_LOGIN.search(errors) else ProviderError
            advice = f"Make `ssh {self._login} sinfo` work without a question"
            return kind(f"no login at {self._login} ({errors or f'exit code {code}'}). {advice}")
        if code == _NOT_FOUND:
            where = f"on {self._login}" if self._login else "here"
            return UsageError(
                f"Provider slurm needs Slurm's programs, and there is no {program} {where}. "
                "Name the cluster's login node: --remote-gpu-hosts=me@login"
            )
        answered = code > 0 and errors and not _NO_ANSWER.search(errors)
        # 255 is also what ssh says when it loses the connection.
        if answered and (code < 128 or f"{program}:" in errors):
            return Refused(errors)
        return ProviderError(f"{program} failed: {errors or f'exit code {code}'}")
