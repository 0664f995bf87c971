"""The fleet on a virtual clock, beside a script and an all-knowing planner in the same markets.

python -m benchmarks.fleet [MARKETS]
"""

from __future__ import annotations

import dataclasses
import math
import random
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from pytest_remotegpu.core.fleet.machine import EndReason
from pytest_remotegpu.core.fleet.reputation import host_outcomes
from pytest_remotegpu.core.model import NO_MATRIX

from .fleet_market import make_market, make_suite
from .fleet_peers import Outcome, best_end, planned, scripted
from .fleet_world import IMAGE, START, World


class Scenario(NamedTuple):
    suite: str
    name: str
    knows_durations: bool = True
    knows_hosts: bool = False
    shards: int | None = None
    models: int = 1

    @property
    def is_an_aside(self) -> bool:
        return self.knows_hosts or self.shards is not None or self.models > 1


SUITES = {"even": "34 even files", "skewed": "skewed, 10 files", "cases": "100,000 cases"}
SCENARIOS = [
    *(Scenario(suite, "no history", knows_durations=False) for suite in SUITES),
    *(Scenario(suite, "durations") for suite in SUITES),
    Scenario("even", "durations and hosts", knows_hosts=True),
    Scenario("even", "durations, 5 GPU models", models=5),
    Scenario("even", "durations, `shards=32`", shards=32),
]


class Trial(NamedTuple):
    ours: Outcome
    script: Outcome
    planner: Outcome
    machines: int
    # The end, if the machines that we got had shared the work without any loss.
    best_with_ours_s: float
    lost_races: int
    throttled: int


def play(scenario: Scenario, seed: int, bundle: int = 50) -> World:
    hosts, suite = make_market(seed, scenario.models), make_suite(scenario.suite, seed, bundle)
    noise = random.Random(seed)
    durations = {
        f"{name}::test_{position}": seconds * noise.uniform(0.8, 1.2)
        for name, file in suite.items()
        for position, seconds in enumerate(file.tests if scenario.knows_durations else ())
    }
    world = World(hosts, suite, durations, scenario.shards).play()
    if not scenario.knows_hosts:
        return world
    # The same market again, in which the hosts that booted have kept the image.
    booted = [box.host for box in world.boxes.values() if box.machine.running_at]
    hosts = [dataclasses.replace(host, pull_s=0) if host in booted else host for host in hosts]
    history = list(host_outcomes(world.run.fleet.machines, IMAGE))
    return World(hosts, suite, durations, scenario.shards, history).play()


def trial(scenario: Scenario, seed: int) -> Trial:
    world = play(scenario, seed)
    machines = len(world.run.entries[NO_MATRIX].shards.slots)
    ready = [box.ready - START for box in world.boxes.values() if box.ready]
    return Trial(
        Outcome(world.dollars, world.seconds),
        scripted(world.hosts, world.suite),
        planned(world.hosts, world.suite, machines),
        machines,
        best_end(ready, world.suite),
        sum(box.machine.end_reason is EndReason.LOST_RACE for box in world.boxes.values()),
        world.throttled,
    )


def _spread(values: Sequence[float], form: str) -> str:
    high = sorted(values)[math.ceil(0.95 * len(values)) - 1]
    return f"{form.format(statistics.median(values))} / {form.format(high)}"


def _row(scenario: Scenario, trials: list[Trial]) -> list[str]:
    def ratio(pairs: list[tuple[float, float]], target: float | None = None) -> str:
        median = statistics.median(ours / theirs for ours, theirs in pairs)
        return f"{median:.2f}" + (" (missed)" if target and round(median, 2) > target else "")

    def both(outcomes: list[Outcome]) -> list[str]:
        dollars, seconds = zip(*outcomes, strict=True)
        return [_spread(dollars, "{:.2f}"), _spread(seconds, "{:.0f}")]

    # The targets are for the default settings.
    targets = (None, None, None) if scenario.shards else (0.25, 0.5, 1.25)
    return [
        SUITES[scenario.suite],
        scenario.name,
        str(len(trials)),
        f"{statistics.median(each.machines for each in trials):g}",
        *both([each.ours for each in trials]),
        *both([each.script for each in trials]),
        *both([each.planner for each in trials]),
        ratio([(each.ours.dollars, each.script.dollars) for each in trials], targets[0]),
        ratio([(each.ours.seconds, each.script.seconds) for each in trials], targets[1]),
        ratio([(each.ours.seconds, each.planner.seconds) for each in trials], targets[2]),
        ratio([(each.ours.seconds, each.best_with_ours_s) for each in trials]),
        str(sum(each.throttled for each in trials)),
    ]


_HEADER = [
    *("Suite", "Run", "Markets", "Machines", "Ours, $", "Ours, s", "Script, $", "Script, s"),
    *("Planner, $", "Planner, s", "$ / script", "s / script", "s / planner"),
    *("s / best with our boots", "429s"),
]


def run(markets: int = 200, scenarios: Sequence[Scenario] = SCENARIOS) -> str:
    """A Markdown table. A pair is the median and the 95th percentile; a ratio is a median."""
    rows = [_HEADER, ["---"] * len(_HEADER)]
    with ProcessPoolExecutor() as pool:
        for scenario in sorted(scenarios, key=lambda each: list(SUITES).index(each.suite)):
            seeds = range(math.ceil(markets / 4) if scenario.is_an_aside else markets)
            rows.append(_row(scenario, list(pool.map(trial, [scenario] * len(seeds), seeds))))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(run(*map(int, sys.argv[1:2])))
