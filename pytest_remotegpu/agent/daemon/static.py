"""The agent on a one-way link: its orders were recorded at launch, and it answers in the log."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Callable

from ...protocol.frames import Carousel
from ...protocol.ids import MANY_FILES, NO_FILE, digest, from_ranges, match_ids, shard_of
from ...protocol.journal import Journal, Record, decode_line
from ...protocol.requirements import fits
from .lease import set_deadline
from .supervisor import Supervisor
from .worker import Worker

_MOST_BOOTS = 4


def main(home: str, start: Record) -> None:
    journal = Journal(os.path.join(home, "journal"))
    earlier = [json.loads(decode_line(line)[1]) for line in journal.lines()]
    boot = sum(record["t"] == "hello" for record in earlier)
    ended = any(record["t"] == "end" for record in earlier)
    journal.append("hello")
    boss = Supervisor(home, journal)
    share = start["share"]
    if boot >= _MOST_BOOTS and not ended:
        boss.fail("boot", "The container keeps restarting.", True)
    elif not ended:
        boss.inboxes[0].put(lambda: boss.start(start))
        boss.inboxes[0].put(lambda: run_share(boss, share, earlier))
        boss.inboxes[0].put(boss.finish)

    carousel = Carousel(journal, boot)
    interval_ends = time.monotonic() + share["interval"]
    leased = False
    while True:
        finished = not boss.inboxes[0].unfinished_tasks and carousel.read_to == journal.size
        lines = carousel.new_lines()
        if time.monotonic() >= interval_ends:
            lines += carousel.end_interval()
            interval_ends = time.monotonic() + share["interval"]
        if lines:
            print("", *lines, sep="\n", flush=True)
        if finished and carousel.turns >= 2 and not leased:
            leased = True
            set_deadline(home, f"+{share['lease']}")
        time.sleep(min(0.5, share["interval"] / 4))


def run_share(boss: Supervisor, share: Record, earlier: list[Record]) -> None:
    """Collect every file of this shard, then run what has no result yet."""
    if boss.stopped:
        return
    pins = dict(share["pins"])
    files = [f for f in boss.files if shard_of(f, share["shards"], pins) == share["shard"]]
    boss.files, boss.other_files = files, sorted({*boss.files} - {*files, NO_FILE})
    if files and boss.job["isolate"] == "none":
        files = [f"{MANY_FILES}{share['shard']}"]
    if digest(files) == share["files_digest"]:
        finished = set(from_ranges(share["files_done"]))
        files = [file for index, file in enumerate(files) if index not in finished]

    # Results from before, on another machine or before a restart, by the digest of the ids.
    done = {key: set(from_ranges(ranges)) for key, ranges in share["tests_done"].items()}
    open_files = {}
    for record in earlier:
        if record["t"] == "collected":
            open_files[record["w"]] = done.setdefault(record["digest"], set())
        elif record["t"] in ("pass", "result") and not record.get("crowded"):
            open_files[record["w"]].add(record["p"])

    # One worker has a file at a time, so all can go by the same notes on it.
    first = boss.workers[0]
    for worker in boss.workers:
        worker.ids, worker.done, worker.failed = first.ids, first.done, first.failed
        worker.failed_before = first.failed_before
    broken = []
    # By file: the cards that each test needs to itself, or -1 if this machine does not fit it.
    wants: dict[str, list[int]] = {}

    def note_needs(worker: Worker) -> None:
        cards = [*boss.machine.health.cards.values()]
        needs = ((row[2:] and row[2].get("needs")) or [0, 1, 0, 0] for row in worker.rows)
        wants[worker.file] = [n[1] * (n[1] > 1 or n[3]) if fits(n, cards) else -1 for n in needs]

    def collect(worker: Worker, file: str) -> None:
        worker.collect(file)
        note_needs(worker)
        broken.append(worker.has_errors)
        worker.done[file] |= done.get(digest(worker.ids[file]), set())

    def run(worker: Worker, file: str, alone: int = 0, failed_only: bool = False) -> None:
        def waiting() -> list[int]:
            chosen = worker.failed_before[file] if failed_only else range(len(wants[file]))
            return [p for p in chosen if p not in worker.done[file] and wants[file][p] == alone]

        if waiting() and not boss.stopped:
            boss.make_room(worker, alone, False)
            if worker.is_open(file) or worker.open(file, digest(worker.ids[file])):
                note_needs(worker)
                worker.run(waiting())

    share_out(boss, files, collect)
    if boss.stopped or boss.job["collect_only"] or (any(broken) and not share["despite_errors"]):
        return
    if share["failed_first"]:
        share_out(boss, files, lambda worker, file: run(worker, file, 0, True))
    share_out(boss, files, run)
    for file in files:
        for alone in sorted({*wants[file]} - {-1, 0}):
            run(first, file, alone)
        for position, crowded in [*first.failed.pop(file, {}).items()]:
            ids = first.ids[file]
            for _ in range(boss.job["reruns"] + crowded):
                boss.make_room(first, max(1, *wants[file][position : position + 1]), True)
                if not boss.stopped and first.open(file, digest(ids)):
                    moved = match_ids(ids, first.ids[file])
                    first.run([moved[position]] if position in moved else [])
                if not first.failed.pop(file, None):
                    break


def share_out(boss: Supervisor, files: list[str], work: Callable[[Worker, str], None]) -> None:
    """Each worker takes the next file, until none is left. This thread is the first worker's."""
    remaining = iter(files)

    def take_files(worker: Worker) -> None:
        for file in remaining:
            if not boss.stopped:
                work(worker, file)

    others = boss.inboxes[1 : len(files)]
    for worker, inbox in zip(boss.workers[1:], others):
        inbox.put(functools.partial(take_files, worker))
    take_files(boss.workers[0])
    for inbox in others:
        inbox.join()
