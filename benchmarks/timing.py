"""Runs commands in turn, checks that each did the whole job, and takes medians."""

import contextlib
import re
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from tests.harness import SCRIPTS, Project


@dataclass(frozen=True)
class Figure:
    seconds: float
    # The peak of the first process alone: the controller, under xdist and under this plugin.
    megabytes: float


def _peak_megabytes(pid):
    with contextlib.suppress(OSError, TypeError):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
    return 0


class Bench:
    def __init__(self, folder, rounds):
        self.folder = folder
        self.rounds = rounds
        self.project = Project(folder)
        self.project.autoload_plugins()
        del self.project.environment["COLUMNS"]

    def start(self, *args):
        return self.project.spawn(SCRIPTS / "pytest", *args, env={"REMOTE_GPU_REPORT": ""})

    def time(self, tests, *commands):
        """The commands run at once, and must pass `tests` tests between them."""
        began, peak = time.monotonic(), 0
        running = [self.start("-q", *args) for args in commands]
        while any(each.process.poll() is None for each in running):
            peak = max(peak, _peak_megabytes(running[0].process.pid))
            time.sleep(0.01)
        seconds = time.monotonic() - began
        results = [each.finish() for each in running]
        assert all(result.code == 0 for result in results), results
        passed = sum(int(re.findall(r"(\d+) passed", result.output)[-1]) for result in results)
        assert passed == tests, f"{passed} tests passed, not {tests}"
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
