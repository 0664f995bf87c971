"""The agent on a one-way link: its orders were recorded at launch, and it answers in the log."""

from __future__ import annotations

import json
import os
import time

from .frames import Carousel
from .journal import Journal, Record, decode_line
from .lease import set_deadline
from .listing import MANY_FILES, NO_FILE, digest, from_ranges, shard_of
from .supervisor import Supervisor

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
        boss.obey(start)
        boss.inboxes[0].put(lambda: run_share(boss, share, earlier))
        boss.obey({"do": "finish"})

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
    worker = boss.workers[0]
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
    for record in earlier:
        if record["t"] == "collected":
            positions = done.setdefault(record["digest"], set())
        elif record["t"] in ("pass", "result"):
            positions.add(record["p"])

    broken = False
    for file in files:
        if not boss.stopped:
            worker.collect(file)
            broken = broken or worker.has_errors
    if boss.stopped or boss.job["collect_only"] or (broken and not share["despite_errors"]):
        return
    for file in files:
        worker.done[file] |= done.get(digest(worker.ids[file]), set())

    def waiting(file: str, failed_only: bool) -> list[int]:
        chosen = worker.failed_before[file] if failed_only else range(len(worker.ids[file]))
        return [position for position in chosen if position not in worker.done[file]]

    for failed_only in (True, False) if share["failed_first"] else (False,):
        for file in files:
            if boss.stopped or not waiting(file, failed_only):
                continue
            if worker.is_open(file) or worker.open(file, digest(worker.ids[file])):
                worker.run(waiting(file, failed_only))
