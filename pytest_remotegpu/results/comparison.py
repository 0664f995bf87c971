"""What changed between two runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..core.model import Variant
from ..text import count
from .failures import kinds_of, new_kinds
from .model import (
    FAILING,
    Entry,
    Labelled,
    Report,
    did_not_run,
    dotted,
    is_own_result,
    is_whole_file,
    model_key,
    outcome_word,
    parents,
)
from .speed import HostSpeed, Timing, host_speeds

LISTS = (
    *("new_failures", "unexcused", "fixed", "still_failing", "newly_skipped", "gone"),
    *("slower", "hungrier"),
)
_PASSING = ("passed", "xpassed")
_SKIPPING = ("skipped", "xfailed")
_BEST_FIRST = (*_PASSING, *_SKIPPING, *FAILING)
_LEAST_MEMORY_RATIO = 1.25
_LEAST_MEMORY_GAIN_MB = 64
_NOTABLE_HOST_FACTOR = 1.3

Pair = tuple[Entry, Entry]


def _severity(entry: Entry) -> int:
    return _BEST_FIRST.index(entry["outcome"])


def _by_test(entries: Iterable[Entry], key: Callable[[str], str]) -> dict[str, list[Entry]]:
    """For each test's name, its worst entry for each GPU model, profile and JUnit suite.

    JUnit may have several cases for one test: for its teardown, or for each attempt. The entry then
    has the kinds of failure of them all.
    """
    worst: dict[tuple[str, str, str, str | None, str | None], Entry] = {}
    for entry in entries:
        gpus = model_key(entry.get("model")), model_key(entry.get("gpu"))
        where = (key(entry["nodeid"]), *gpus, entry.get("profile"), entry.get("suite"))
        other = worst.get(where, entry)
        worst[where] = max(other, entry, key=_severity)
        if other is not entry and other["outcome"] in FAILING and entry["outcome"] in FAILING:
            kinds = list(dict.fromkeys([*kinds_of(other), *kinds_of(entry)]))
            worst[where] = {**worst[where], "failure_kinds": kinds}
    by_test = defaultdict(list)
    for (name, *_), entry in worst.items():
        by_test[name].append(entry)
    return dict(by_test)


def _change(entry: Labelled, before: object, after: object) -> dict[str, Any]:
    return {
        "nodeid": entry["nodeid"],
        "model": entry.get("model"),
        **({"profile": entry["profile"]} if entry.get("profile") else {}),
        "before": before,
        "after": after,
    }


class Comparison:
    def __init__(self, before: Report, by_nodeid: bool) -> None:
        """Tests are matched by node id; or, if either run is JUnit, by their dotted names."""
        self._key: Callable[[str], str] = str if by_nodeid else dotted
        self._entries = before["tests"]
        self._before = _by_test(self._entries, self._key)
        self._profiles = {each.get("profile") for each in self._entries}

    def _earlier_results(self, entry: Entry) -> list[Entry]:
        """The test's earlier results on the same GPU model, or else those on every model.

        Likewise they are those under the same profile, unless the earlier run had no such profile.
        """
        candidates = self._before.get(self._key(entry["nodeid"]), [])
        if (profile := entry.get("profile")) in self._profiles:
            candidates = [each for each in candidates if each.get("profile") == profile]
        if entry.get("suite") and any(each.get("shares_name") for each in (entry, *candidates)):
            candidates = [
                each for each in candidates if each.get("suite") in (entry["suite"], None)
            ]
        if len(candidates) > 1:
            for field in ("gpu", "model"):
                wanted = model_key(entry.get(field))
                if same := [
                    each for each in candidates if wanted and model_key(each.get(field)) == wanted
                ]:
                    return same
        return candidates

    def _counterpart(self, entry: Entry) -> Entry | None:
        """The earlier result to compare with: the best of `_earlier_results`."""
        earlier = self._earlier_results(entry)
        return min(earlier, key=lambda each: (_severity(each), is_own_result(each)), default=None)

    def _new_kinds(self, entry: Entry) -> list[str] | None:
        """The ways in which a test fails now and did not before.

        None unless the test itself failed in both runs; what did not run has not failed.
        """
        earlier = self._earlier_results(entry)
        if earlier and all(e["outcome"] in FAILING and is_own_result(e) for e in (entry, *earlier)):
            return list(dict.fromkeys(kind for old in earlier for kind in new_kinds(old, entry)))
        return None

    def is_known(self, entry: Entry) -> bool:
        """Whether the test fails, and only in ways in which it failed before."""
        return entry["outcome"] in FAILING and self._new_kinds(entry) == []

    def changes(
        self, after: Report, was_left_out: Callable[[Entry], bool] = lambda entry: False
    ) -> dict[str, Any]:
        """The report's `regressions`. `was_left_out` tells a deselected test from a deleted one."""
        found: dict[str, Any] = {name: [] for name in (*LISTS, "notes")}
        now = _by_test(after["tests"], self._key)
        passed_twice = []
        for entry in (each for entries in now.values() for each in entries):
            old = self._counterpart(entry)
            if name := self._list_for(old, entry):
                found[name].append(_change(entry, old and outcome_word(old), entry["outcome"]))
                if name == "new_failures" and (kinds := self._new_kinds(entry)):
                    found[name][-1]["new_kinds"] = kinds
            if old and old["outcome"] in _PASSING and entry["outcome"] in _PASSING:
                passed_twice.append((old, entry))
        self._add_absent(found, after, was_left_out)
        self._add_measures(found, after["tests"], passed_twice)
        if self._before and now and self._before.keys().isdisjoint(now):
            found["notes"].append(
                "No test is in both runs. Were they made with another rootdir or --junit-prefix?"
            )
        return found

    def _list_for(self, old: Entry | None, entry: Entry) -> str | None:
        """Which of `LISTS` a test's change of outcome belongs in, if any."""
        outcome, was = entry["outcome"], old["outcome"] if old and not did_not_run(old) else None
        if did_not_run(entry):
            return None
        if outcome in FAILING and not is_own_result(entry):
            return "unexcused" if was in FAILING else "new_failures"
        if outcome in FAILING:
            return "still_failing" if self.is_known(entry) else "new_failures"
        if outcome in _SKIPPING:
            return "newly_skipped" if was and was not in _SKIPPING else None
        return "fixed" if was in FAILING else None

    def _add_absent(
        self, found: dict[str, Any], after: Report, was_left_out: Callable[[Entry], bool]
    ) -> None:
        """List the earlier tests that have no result now, unless the run just left them out."""
        now: defaultdict[str | None, list[Entry]] = defaultdict(list)
        for entry in after["tests"]:
            now[entry.get("profile")].append(entry)
        # Each profile of both runs is compared with itself, and any other with the whole run.
        before: defaultdict[str | None, dict[str, Entry]] = defaultdict(dict)
        for name, entries in self._before.items():
            for old in entries:
                profile = old.get("profile")
                before[profile if profile in now else None].setdefault(name, old)
        not_compared = 0
        for profile, earlier in before.items():
            later: Report = {**after, "tests": now[profile]} if profile else after
            names = {self._key(each["nodeid"]) for each in later["tests"]}
            if absent := [old for name, old in earlier.items() if name not in names]:
                not_compared += self._list_absent(found, absent, later, profile, was_left_out)
        if not_compared:
            found["notes"].append(
                f"Not selected or not reached: {count(not_compared, 'earlier test')}."
            )

    def _list_absent(
        self,
        found: dict[str, Any],
        absent: Sequence[Entry],
        after: Report,
        profile: str | None,
        was_left_out: Callable[[Entry], bool],
    ) -> int:
        """Returns how many of them cannot be compared."""
        files = {dotted(each["nodeid"]): each for each in after["tests"] if is_whole_file(each)}
        with_tests: set[str] = set()
        if any(map(is_whole_file, absent)):
            with_tests = {
                name for each in after["tests"] for name in parents(dotted(each["nodeid"]))
            }
        not_compared = 0
        for old in absent:
            name, was = dotted(old["nodeid"]), outcome_word(old)
            file = next((files[parent] for parent in parents(name) if parent in files), None)
            if file and file["outcome"] == "skipped":
                if old["outcome"] not in _SKIPPING:
                    found["newly_skipped"].append(_change(old, was, "skipped"))
            elif is_whole_file(old) and name in with_tests:
                if was in FAILING:
                    found["fixed"].append(_change(old, was, "collected"))
            elif is_whole_file(old) and did_not_run(old):
                continue  # The file never ran, so its tests are unknown.
            elif file or after.get("stopped_early") or was_left_out(old):
                not_compared += 1
            else:
                gone: Labelled = {"nodeid": old["nodeid"], "profile": profile}
                found["gone"].append(_change(gone, was, None))
        return not_compared

    def _add_measures(
        self, found: dict[str, Any], entries: Sequence[Entry], pairs: Sequence[Pair]
    ) -> None:
        """Compare time and memory. `pairs` are the results of the tests that passed twice."""
        by_gpu = defaultdict(list)
        for old, new in pairs:
            if _conditions(old) == _conditions(new):
                by_gpu[_conditions(new)].append((old, new))
        if others := len(pairs) - sum(map(len, by_gpu.values())):
            has_profiles = any(self._profiles) or any(each.get("profile") for each in entries)
            what = "GPU model or profile" if has_profiles else "GPU model"
            found["notes"].append(
                f"Time and memory are not compared for {count(others, 'result')}: "
                f"the earlier run had another {what}, or names none."
            )
        warm_ups = _warm_ups(self._entries, entries, pairs)
        for same in by_gpu.values():
            timings = [_timing(old, new, warm_ups.get(id(new), 0.0)) for old, new in same]
            speeds = host_speeds(timings)
            for (old, new), timing in zip(same, timings, strict=True):
                if ratio := speeds[timing.waits].slowdown(timing):
                    change = _change(new, timing.before, timing.after)
                    found["slower"].append({**change, "ratio": round(ratio, 2)})
                found["hungrier"] += _memory_regression(old, new)
            found["notes"] += _about_the_host(max(speeds.values(), key=len), same[0][1])
        for name in ("slower", "hungrier"):
            found[name].sort(key=lambda change: change["before"] - change["after"])


def _conditions(entry: Entry) -> tuple[str, str | None]:
    """What two results must have in common, for their times to be compared."""
    return model_key(entry.get("gpu")), entry.get("profile")


def _timing(old: Entry, new: Entry, warm_up: float) -> Timing:
    # Shared fixtures are set up by whichever test comes first, so the call alone is steadier.
    before, after = old.get("call_s"), new.get("call_s")
    if before is None or after is None:
        before, after = old.get("duration_s") or 0.0, new.get("duration_s") or 0.0
    # JUnit has neither `call_s` nor `cpu_s`, and a report leaves out a `cpu_s` that is near zero.
    measured = next((each for each in (old, new) if each.get("call_s") is not None), None)
    waits = bool(measured and (measured.get("cpu_s") or 0) < (measured.get("duration_s") or 0) / 10)
    machines = (old.get("machine"), new.get("machine"))
    return Timing(new["nodeid"].partition("[")[0], before, after, machines, warm_up, waits)


def _first_in_process(entries: Sequence[Entry]) -> set[int]:
    """The `id` of each entry that was the first test of its process.

    Where no entry records that, the first test of each file on each machine is taken for one.
    """
    if any(entry.get("cold") for entry in entries):
        return {id(entry) for entry in entries if entry.get("cold")}
    firsts: dict[object, Entry] = {}
    for entry in entries:
        if entry["outcome"] != "skipped":
            firsts.setdefault((entry["nodeid"].partition("::")[0], entry.get("machine")), entry)
    return set(map(id, firsts.values()))


def _warm_ups(
    before: Sequence[Entry], after: Sequence[Entry], pairs: Sequence[Pair]
) -> dict[int, float]:
    """Extra seconds to allow each test that is now the first of its process, and was not before.

    A process's first test pays for starting CUDA and for compiling. So it is allowed the time of
    the test that came first in its file before. The keys are the `id` of the later entries.
    """
    was_first, is_first = _first_in_process(before), _first_in_process(after)
    longest: defaultdict[str, float] = defaultdict(float)
    for entry in before:
        if id(entry) in was_first:
            file = entry["nodeid"].partition("::")[0]
            longest[file] = max(longest[file], entry.get("duration_s") or 0.0)
    # A plain pytest run has one process, so only its very first test has paid.
    at_least = (
        0.0 if any(each.get("machine") for each in before) else next(iter(longest.values()), 0)
    )
    return {
        id(new): max(at_least, longest[old["nodeid"].partition("::")[0]])
        for old, new in pairs
        if id(new) in is_first and id(old) not in was_first
    }


def _memory_regression(old: Entry, new: Entry) -> Iterator[dict[str, Any]]:
    before, after = old.get("peak_memory_mb"), new.get("peak_memory_mb")
    if before is None or after is None:
        return
    if after >= max(before * _LEAST_MEMORY_RATIO, before + _LEAST_MEMORY_GAIN_MB):
        yield {**_change(new, before, after), "ratio": round(after / max(before, 1), 2)}


def _about_the_host(speed: HostSpeed, entry: Entry) -> Iterator[str]:
    where = Variant(entry.get("gpu") or "", entry.get("profile") or "").where
    if not 1 / _NOTABLE_HOST_FACTOR < speed.factor < _NOTABLE_HOST_FACTOR:
        yield (
            f"The typical test{where} took {speed.factor:.2g} times as long as before. "
            "That is put down to the host."
        )
    if (ratio := speed.usual_least_ratio) >= 1.9:
        yield f"Times{where} vary so much that only a test {ratio:.1f} times as slow is listed."
