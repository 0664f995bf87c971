"""The daemon on the one-way logs link: it schedules its own shard, and answers in the log."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import time

from ...protocol.commands import Start
from ...protocol.events import Event, Hello
from ...protocol.frames import Carousel
from ...protocol.journal import Journal, decode_line
from ...protocol.spec import LogsStart
from ...scheduling.shard import ShardRunner, finished_ids
from .lease import set_deadline
from .supervisor import Supervisor

_MOST_BOOTS = 4


def main(home: str, start: LogsStart) -> None:
    journal = Journal(os.path.join(home, "journal"))
    earlier: list[Event] = [json.loads(decode_line(line)[1]) for line in journal.lines()]
    kinds = [event["t"] for event in earlier]
    boot = kinds.count("hello")
    journal.append(Hello(t="hello"))
    supervisor = Supervisor(home, journal)
    heard: queue.SimpleQueue[Event] = queue.SimpleQueue()
    runner = ShardRunner(start["job"], start["shard"], supervisor.obey)
    runner.done_ids = finished_ids(earlier)
    is_done = "end" in kinds or boot >= _MOST_BOOTS

    def schedule() -> None:
        nonlocal is_done
        with contextlib.suppress(queue.Empty):
            event = heard.get(timeout=0.1)
            is_done |= event["t"] == "end"
            runner.handle(event, time.monotonic())
        if heard.empty():
            runner.step(time.monotonic())

    if not is_done:
        journal.listener = heard.put
        supervisor.repeat(schedule)
        supervisor.obey(Start(do="start", job=start["job"]))
    elif "end" not in kinds:
        supervisor.fail("boot", "The container keeps restarting.", True)

    carousel = Carousel(journal, boot)
    interval_ends = time.monotonic() + start["interval"]
    leased = False
    while True:
        is_all_read = is_done and carousel.read_to == journal.size
        lines = carousel.new_lines()
        if time.monotonic() >= interval_ends:
            lines += carousel.end_interval()
            interval_ends = time.monotonic() + start["interval"]
        if lines:
            print("", *lines, sep="\n", flush=True)
        if is_all_read and carousel.turns >= 2 and not leased:
            leased = True
            set_deadline(home, f"+{start['lease']}")
        time.sleep(min(0.5, start["interval"] / 4))
