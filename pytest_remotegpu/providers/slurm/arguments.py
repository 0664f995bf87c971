"""The arguments of `sbatch`: ours, and those of `slurm-args`."""

from __future__ import annotations

import math
import re
import shlex

from ...errors import UsageError
from ...settings import Settings
from . import PARTITION, SLURM_ARGS

# --export=ALL passes only the few variables that `commands` keeps. NONE makes slurmd run `su`.
_FIXED = ("--nodes=1", "--no-requeue", "--export=ALL", "--chdir=/tmp", "--output=/dev/null")
_ONE_JOB = "each shard is one plain job on one node"
_GPUS = "set `type` and `count`"
_OUTPUT = "a job prints nothing, and its results come back through srun"
_NO_ANSWER = "sbatch must submit the job, and answer at once"
# Options that would hide a job from us or lift its limit, each with what to do instead.
_RESERVED = {
    "time": "the time limit follows `timeout`",
    "job-name": "jobs are found and cancelled by their names. Set `label`",
    "clusters": "set SLURM_CLUSTERS, which the listing follows too",
    "gres": _GPUS,
    "chdir": "the project is uploaded to a temporary folder",
    **dict.fromkeys(("export", "export-file", "get-user-env"), "pass variables in `env`"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"), _GPUS),
    **dict.fromkeys(("array", "nodes", "requeue", "wrap", "uid", "gid"), _ONE_JOB),
    **dict.fromkeys(("output", "error", "input"), _OUTPUT),
    **dict.fromkeys(("wait", "test-only", "quiet", "help", "usage", "version"), _NO_ANSWER),
}
_SHORT = {
    "t": "time",
    "J": "job-name",
    "M": "clusters",
    "D": "chdir",
    "G": "gpus",
    "a": "array",
    "N": "nodes",
    "o": "output",
    "e": "error",
    "i": "input",
    "W": "wait",
    "Q": "quiet",
    "h": "help",
    "V": "version",
}
# A short option, possibly after flags that take no value, as in -Ht5.
_LETTER = re.compile(r"-[HOsv]*([A-Za-z])")


def _joined(words: list[str]) -> list[str]:
    """Each option with its value in one word, since sbatch takes a stray word for the script."""
    options: list[str] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word):
            options.append(word)
        elif options and re.fullmatch(r"--[\w-]+|-[A-Za-z](?<![HOsv])", options[-1]):
            options[-1] += f"={word}" if options[-1].startswith("--") else word
        else:
            raise UsageError(
                f"{word[:80]!r} in `slurm-args` is no option. Write it like '--qos=short --mem=8G'."
            )
    return options


def _refuse_if_reserved(option: str) -> None:
    if letter := _LETTER.match(option):
        names = [_SHORT[letter[1]]] if letter[1] in _SHORT else []
    else:
        # sbatch accepts any prefix of a long option.
        names = [name for name in _RESERVED if name.startswith(option[2:].partition("=")[0])]
    if names:
        raise UsageError(f"`slurm-args` cannot hold {option[:80]}: {_RESERVED[names[0]]}.")


class Arguments:
    def __init__(self, settings: Settings) -> None:
        try:
            options = _joined(shlex.split(re.sub(r"\\\r?\n", " ", settings[SLURM_ARGS] or "")))
        except ValueError as error:
            raise UsageError(f"`slurm-args` cannot be read: {error}.") from None
        named = {
            "partition": settings[PARTITION],
            "account": settings.account,
            "cpus-per-task": settings.cores,
            "mem": settings.ram and f"{math.ceil(settings.ram * 1024)}M",
        }
        self._given = [f"--{name}={value}" for name, value in named.items() if value]
        if settings.keep:
            # Slurm may then cut the rest, to fit the partition or to start the job sooner.
            self._given.append(f"--time-min={math.ceil(settings.timeout / 60)}")
        self._other_gres: list[str] = []
        self.partition = settings[PARTITION]
        for option in options:
            if option.startswith("--gres=") and not re.search(r"[=,:/]gpu\b", option):
                self._other_gres.append(option.removeprefix("--gres="))
                continue
            _refuse_if_reserved(option)
            self._given.append(option)
            if found := re.match("(?:-p|--partition=)(.+)", option):
                self.partition = found[1]

    def for_job(self, name: str, gres: str, seconds: float) -> list[str]:
        # Slurm counts in minutes, and takes 0 for no limit.
        minutes = max(1, math.ceil(seconds / 60))
        resources = ",".join([gres, *self._other_gres])
        own = [f"--job-name={name}", f"--time={minutes}", f"--gres={resources}"]
        return [*_FIXED, *own, *self._given]
