"""Runs commands in turn, checks that each did the whole job, and takes medians."""

import compileall
import contextlib
import functools
import re
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.harness import SCRIPTS, Project

RELEASE = "0b5de76"


@dataclass(frozen=True)
class Figure:
    seconds: float
    # The peak of the first process alone: the controller, under xdist and under this plugin.
    megabytes: float


def _peak_megabytes(pid):
    with contextlib.suppress(OSError, TypeError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    return 0


def _count(word, result):
    totals = re.findall(r"(?m)^.*\d passed.* in \d.*", result.output)[-1]
    return sum(map(int, re.findall(rf"(\d+) {word}", totals)))


class Bench:
    def __init__(self, folder, rounds):
        self.folder = folder
        self.rounds = rounds
        self.project = Project(folder)
        self.project.autoload_plugins()
        del self.project.environment["COLUMNS"]

    def start(self, *args, env=()):
        variables = {"REMOTE_GPU_REPORT": "", **dict(env)}
        return self.project.spawn(SCRIPTS / "pytest", *args, env=variables)

    @functools.cached_property
    def released(self):
        """Variables under which the plugin is the last release."""
        folder = self.folder / "released"
        folder.mkdir()
        archive = ["git", "-C", Path(__file__).parents[1], "archive", RELEASE, "pytest_remotegpu"]
        subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(archive), check=True)
        compileall.compile_dir(folder, quiet=1)
        return {"PYTHONPATH": str(folder)}

    def time(self, tests, *commands, failed=0, env=()):
        """The commands run at once. Between them `tests` tests must pass, and `failed` fail."""
        began, peak = time.monotonic(), 0
        running = [self.start("-q", *args, env=env) for args in commands]
        while any(each.process.poll() is None for each in running):
            peak = max(peak, _peak_megabytes(running[0].process.pid))
            time.sleep(0.01)
        seconds = time.monotonic() - began
        results = [each.finish() for each in running]
        assert max(result.code for result in results) == bool(failed), results
        counts = [sum(_count(word, each) for each in results) for word in ("passed", "failed")]
        assert counts == [tests, failed], results
        return Figure(seconds, peak)

    def side_by_side(self, contenders, rounds=None):
        """By name, the median of what each function returns. They take turns."""
        taken = [
            {name: run() for name, run in contenders.items()} for _ in range(rounds or self.rounds)
        ]
        return {
            name: Figure(
                statistics.median(each[name].seconds for each in taken),
                statistics.median(each[name].megabytes for each in taken),
            )
            for name in contenders
        }


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
