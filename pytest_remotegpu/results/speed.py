"""Finds the tests that became slower, from one timing of each test in each of two runs.

The runs had different hosts, so a test's own ratio of times says little. Each test's change is the
logarithm of that ratio, and is modelled as

    change = overall + effect of the earlier machine + effect of the later machine + residual

The first three are fitted to all tests with medians, which a few regressions cannot move. The
residuals of tests of similar length then give the noise. A test is slower if its residual is beyond
that noise, and it also lost a minimum of real time. docs/comparing.md has the measured error rates.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median, median_low

# Shorter times are mostly noise from the operating system's scheduler.
MEASURABLE_S = 0.05
# A slower test takes at least this many times its expected time. Noise raises the threshold.
_LEAST_RATIO = 1.5
# Timings count as steady while noise keeps the threshold below this.
_STEADY_RATIO = 1.65
# It must also take this many times its earlier time, whatever the hosts explain.
_LEAST_RAW_RATIO = 1.15
# And lose this many seconds: with steady timings, with noisy ones, and if it was too short to time.
_LEAST_GAIN_S = 0.1
_LEAST_GAIN_AMID_NOISE_S = 0.25
_LEAST_GAIN_UNMEASURABLE_S = 1.0
# The fewest tests from which a machine's effect, and the noise, are estimated.
_ENOUGH_FOR_A_MACHINE = 3
_ENOUGH_FOR_NOISE = 4
# The noise of a test comes from at least this many tests, the nearest in length.
_PEERS = 24
# Logarithms of ratios, like every change and effect: the largest spread of steady residuals, and
# the extra evidence that it takes to call a machine fast.
_STEADY = 0.07
_CHANCE_AGREEMENT = 1.0

# The effect of each machine: those of the earlier run, and those of the later one.
_Effects = tuple[dict[Hashable, float], dict[Hashable, float]]


@dataclass(eq=False)
class Timing:
    """One test's seconds in two runs on one GPU model, and the machine of each."""

    function: str
    before: float
    after: float
    machines: tuple[Hashable, Hashable]
    # Seconds of `after` that may have gone into starting its process.
    warm_up: float = 0.0
    # Whether it mostly waited, as for a GPU, so that the speed of the host's CPU hardly mattered.
    waits: bool = False

    @cached_property
    def change(self) -> float:
        return math.log(max(self.after, 0.001) / max(self.before, 0.001))


def _typical(timings: Sequence[Timing], value: Callable[[Timing], float]) -> float:
    """The median over test functions of each function's median.

    In a plain median, one slower function with thousands of cases would look like a slower host.
    """
    by_function = defaultdict(list)
    for timing in timings:
        by_function[timing.function].append(value(timing))
    if len(by_function) < _ENOUGH_FOR_A_MACHINE:
        return median_low(map(value, timings))
    return median_low(map(median, by_function.values()))


def _spread(residuals: Sequence[float]) -> float:
    """A robust standard deviation, from the 85th percentile of the absolute residuals.

    The usual median would be near zero whenever half of the tests are very steady.
    """
    sizes = sorted(map(abs, residuals))
    return sizes[round(0.85 * (len(sizes) - 1))] / 1.44 if sizes else 0.0


class HostSpeed:
    """Fits change = overall + old machine + new machine to the tests, by median polish.

    The cautious fit gives a machine an effect only if that is well beyond the scatter of its tests.
    The free fit gives each one, and is used if it halves the spread with enough tests per machine.
    """

    def __init__(self, timings: Sequence[Timing]) -> None:
        sample = _measurable(timings)
        self._overall = _typical(sample, lambda each: each.change) if len(sample) > 1 else 0.0
        self._sample = sample
        self._effects: _Effects = ({}, {})
        cautious, cautious_spread = self._fit(cautious=True)
        _, free_spread = self._fit(cautious=False)
        if not (
            free_spread < cautious_spread / 2 and len(sample) >= 3 * sum(map(len, self._effects))
        ):
            self._effects = cautious
        self._least_ratios: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._sample)

    @property
    def factor(self) -> float:
        return math.exp(self._overall)

    @property
    def usual_least_ratio(self) -> float:
        return median(map(self.least_ratio, self._sample)) if self._sample else _LEAST_RATIO

    def _fit(self, cautious: bool) -> tuple[_Effects, float]:
        self._effects = ({}, {})
        for side in (1, 0) * 3:
            self._polish(side, cautious)
        return self._effects, _spread([self._residual(each) for each in self._sample])

    def _polish(self, side: int, cautious: bool) -> None:
        by_machine = defaultdict(list)
        for timing in self._sample:
            by_machine[timing.machines[side]].append(timing)
        effects = self._effects[side]
        for machine, timings in by_machine.items():
            if len(timings) < _ENOUGH_FOR_A_MACHINE or len(by_machine) == 1:
                continue
            effect = _typical(timings, self._residual)
            scatter = (
                median(abs(self._residual(each) - effect) for each in timings) if cautious else 0
            )
            # A few tests can be fast by chance. If their machine were then taken to be fast, its
            # other tests would be reported as slower.
            margin = _CHANCE_AGREEMENT if cautious and effect < 0 else 0.0
            if abs(effect) > (4 * scatter + margin) / math.sqrt(len(timings)):
                effects[machine] = effects.get(machine, 0.0) + effect

    def _expected(self, timing: Timing) -> float:
        old, new = timing.machines
        return self._overall + self._effects[0].get(old, 0.0) + self._effects[1].get(new, 0.0)

    def _residual(self, timing: Timing) -> float:
        return timing.change - self._expected(timing)

    def least_ratio(self, timing: Timing) -> float:
        """The threshold for this test, from tests of similar length, as short ones are noisier."""
        size = round(math.log2(max(timing.before, MEASURABLE_S)))
        if size not in self._least_ratios:
            by_distance = sorted(self._sample, key=lambda each: abs(math.log2(each.before) - size))
            near = sum(abs(math.log2(each.before) - size) <= 1 for each in by_distance)
            noise = self._noise(by_distance[: max(near, _PEERS)])
            self._least_ratios[size] = max(_LEAST_RATIO, math.exp(min(noise, 10)))
        return self._least_ratios[size]

    def _noise(self, peers: Sequence[Timing]) -> float:
        """The largest change that chance would give to one of these tests."""
        if len(peers) < _ENOUGH_FOR_NOISE:
            return 0.0
        residuals = {each: self._residual(each) for each in peers}
        # Large slowdowns count toward the noise only if the other tests are noisy too.
        spread = _spread([each for each in residuals.values() if each < math.log(_LEAST_RATIO)])
        if spread > _STEADY:
            spread = _spread(list(residuals.values()))
        # Rare stalls are as likely in either run. Those of the earlier run show as speed-ups, whose
        # size so tells how large a slowdown a stall can cause.
        gains: defaultdict[str, float] = defaultdict(float)
        for timing, residual in residuals.items():
            gains[timing.function] = max(gains[timing.function], -residual)
        second_gain = min(heapq.nlargest(2, gains.values())) if len(gains) > 1 else 0.0
        return max(spread * (math.sqrt(2 * math.log(len(self._sample))) + 2), 1.5 * second_gain)

    def slowdown(self, timing: Timing) -> float | None:
        """How many times slower the test is than its host explains, if that is beyond the noise."""
        expected = max(timing.before, 0.001) * math.exp(self._expected(timing))
        after = timing.after - timing.warm_up
        ratio = self.least_ratio(timing)
        steady = ratio < _STEADY_RATIO
        shown_steady = steady and len(self._sample) >= _ENOUGH_FOR_NOISE
        gain = _LEAST_GAIN_S if shown_steady else _LEAST_GAIN_AMID_NOISE_S
        gain = gain if timing.before >= MEASURABLE_S else _LEAST_GAIN_UNMEASURABLE_S
        # On a faster host, a test whose time stayed the same must not count as slower.
        raw_ratio = _LEAST_RAW_RATIO if steady else math.sqrt(ratio)
        least = max(expected * ratio, expected + gain, timing.before * raw_ratio)
        return timing.after / expected if after >= least else None


def host_speeds(timings: Sequence[Timing]) -> dict[bool, HostSpeed]:
    """One fit for tests that wait and one for those that compute, which a busy host slows more."""
    kinds = {waits: [each for each in timings if each.waits == waits] for waits in (False, True)}
    return {
        waits: HostSpeed(own if len(_measurable(own)) > 1 else timings)
        for waits, own in kinds.items()
        if own
    }


def _measurable(timings: Sequence[Timing]) -> list[Timing]:
    return [t for t in timings if min(t.before, t.after) >= MEASURABLE_S and not t.warm_up]
