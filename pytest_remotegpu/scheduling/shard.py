"""A machine's part of the suite on the logs link, and the loop that runs it.

The controller cannot talk to the machine, so both work out the same partition from the `Shard`
that went with the create request.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..protocol.commands import Command, Finish, Stop
from ..protocol.events import Collected, Event, Passed, Result, stops_the_run
from ..protocol.ids import digest, from_ranges, shard_of, to_ranges
from ..protocol.items import Item, expand_rows, item_of
from ..protocol.spec import JobSpec, Shard
from .suite import Attempt, Collection, Suite, Test, attempt_of, connect
from .workers import Host
from .worksteal import Scheduler


def owners(collection: Collection, shards: int, pins: dict[int, int]) -> dict[str, int]:
    """The shard of each file. Files that are tied go with the first of them."""
    ties: defaultdict[str, list[Any]] = defaultdict(list)
    for test, item in zip(collection.tests, collection.items):
        ties[test.file] += item.ties
    joined = connect(ties, lambda file: [(file,), *ties[file]])
    return {file: shard_of(files[0], shards, pins) for files in joined for file in files}


def by_file(collection: Collection) -> dict[str, tuple[str, list[Test]]]:
    """Each file's tests, with the digest of their ids."""
    indices = defaultdict(list)
    for index, test in enumerate(collection.tests):
        indices[test.file].append(index)
    return {
        file: (digest(collection.items[i].nodeid for i in own), [collection.tests[i] for i in own])
        for file, own in indices.items()
    }


def progress(
    files: Sequence[str], collections: Iterable[Collection]
) -> tuple[list[list[int]], dict[str, list[list[int]]]]:
    """`files_done` and `tests_done` of a `Shard`, for a machine that replaces another."""
    whole, tests_done = set(), {}
    for collection in collections:
        for file, (key, tests) in by_file(collection).items():
            done = [index for index, test in enumerate(tests) if test.done]
            if len(done) == len(tests):
                whole.add(file)
            elif done and file in files:
                tests_done[key] = to_ranges(done)
    return to_ranges(index for index, file in enumerate(files) if file in whole), tests_done


class _Reader:
    """Puts together the events of this machine's own journal."""

    def __init__(self) -> None:
        self.parts: defaultdict[tuple[str, int], list[Any]] = defaultdict(list)
        self.previous: list[Item] = []

    def take(self, kind: str, worker: int) -> list[Any]:
        return self.parts.pop((kind, worker), [])

    def items(self, event: Collected) -> list[Item] | None:
        if "listing" not in event:
            return None
        rows = self.take("rows", event["w"])
        read = [range(*row) if type(row[0]) is int else item_of(row) for row in rows]
        items = list(expand_rows(read, self.previous))
        if not event["file"]:
            self.previous = items
        return items

    def attempt(self, event: Passed | Result) -> Attempt:
        reports = self.take("reports", event["w"])
        phases = ((each["when"], each["outcome"], "subtest" in each) for each in reports)
        flags = (bool(event.get(name)) for name in ("cold", "crowded", "fatal"))
        return attempt_of(phases, *flags)


def finished_ids(earlier: Iterable[Event]) -> set[str]:
    """The tests that have a result in a journal from before the container was restarted."""
    reader, done = _Reader(), set()
    listed: dict[str, list[Item]] = {}
    items = {}
    for event in earlier:
        if event["t"] == "hello":
            reader = _Reader()
        elif event["t"] == "part":
            reader.parts[event["of"], event["w"]] += event["values"]
        elif event["t"] == "collected":
            items[event["w"]] = listed.setdefault(event["digest"], reader.items(event) or [])
        elif (event["t"] == "pass" or event["t"] == "result") and not event.get("crowded"):
            done.add(items[event["w"]][event["i"]].nodeid)
    return done


class ShardRunner:
    """Does for one machine what the controller does on a live link, and ends with `Finish`."""

    def __init__(self, job: JobSpec, shard: Shard, send: Callable[[Command], None]) -> None:
        self.job = job
        self.shard = shard
        self.pins = dict(shard["pins"])
        self.send = send
        self.done_ids: set[str] = set()
        self.reader = _Reader()
        self.suite = Suite(job["reruns"], lambda *_: None)
        self.scheduler = Scheduler(self.suite, lambda _, command: send(command), {}, {})
        self.gpus: list[list[Any]] = []
        self.has_errors = self.is_over = False

    def handle(self, event: Event, now: float) -> None:
        """Events of any other kind matter only to the controller."""
        scheduler, reader = self.scheduler, self.reader
        workers = scheduler.workers
        if self.is_over:
            return
        if event["t"] == "part":
            reader.parts[event["of"], event["w"]] += event["values"]
        elif event["t"] == "machine":
            self.gpus = event["gpus"]
        elif event["t"] == "failed" or (event["t"] == "ready" and stops_the_run(event["status"])):
            self._end(True)
        elif event["t"] == "ready":
            files = self._own(reader.take("files", 0)) if self.job["isolate"] == "file" else None
            self._note_errors(0)
            scheduler.add_host(Host(event["workers"], self.gpus, None), files, now)
        elif event["t"] == "collected":
            self._note_errors(event["w"])
            items = reader.items(event)
            scheduler.collected(workers[event["w"]], event["file"], event["digest"], items, now)
        elif event["t"] == "pass" or event["t"] == "result":
            scheduler.finished(workers[event["w"]], event["i"], reader.attempt(event), now)
            if 0 < self.job["maxfail"] <= self.suite.failures:
                self._end(True)
        elif scheduler.expected > 1 and event["t"] == "released":
            scheduler.released(workers[event["w"]], from_ranges(event["tests"]), now)
        elif event["t"] == "ended":
            if stops_the_run(event["status"]):
                self._end(True)
            scheduler.cut_at(workers[event["w"]], event["status"])
            scheduler.ended(workers[event["w"]], from_ranges(event["left_out"]))

    def step(self, now: float) -> None:
        scheduler = self.scheduler
        if self.is_over or not scheduler.hosts:
            return
        if not scheduler.wanted and all(self.suite.references.values()):
            if self.job["collect_only"] or (self.has_errors and not self.job["despite_errors"]):
                self._end(False)
                return
            self._begin()
        scheduler.step(now)
        if not scheduler.is_needed(scheduler.hosts[0]):
            self._end(False)

    def _note_errors(self, worker: int) -> None:
        reports = self.reader.take("reports", worker)
        self.has_errors |= any(report["outcome"] == "failed" for report in reports)

    def _own(self, files: Iterable[str], known: Mapping[str, int] = {}) -> list[str]:
        """This shard's files, without those that an earlier machine has finished."""
        shard = self.shard
        files = [
            file
            for file in files
            if known.get(file, shard_of(file, shard["count"], self.pins)) == shard["number"]
        ]
        done = set(from_ranges(shard["files_done"] * (digest(files) == shard["files_digest"])))
        return [file for index, file in enumerate(files) if index not in done]

    def _begin(self) -> None:
        shard, suite = self.shard, self.suite
        others = set()
        if whole := suite.references.get(None):
            known = owners(whole, shard["count"], self.pins)
            others = known.keys() - self._own(sorted(known), known)
        for collection in filter(None, suite.references.values()):
            for key, tests in by_file(collection).values():
                done = set(from_ranges(shard["tests_done"].get(key, [])))
                for index, test in enumerate(tests):
                    test.done = index in done or test.item.nodeid in self.done_ids
        self.scheduler.begin(lambda test: test.file not in others)

    def _end(self, at_once: bool) -> None:
        self.is_over = True
        if at_once:
            self.send(Stop(do="stop"))
        self.send(Finish(do="finish"))
