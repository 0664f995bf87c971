"""Turns the lines of a journal into records, or finds that it breaks the protocol."""

from __future__ import annotations

import base64
import contextlib
import functools
import json
import re
import zlib
from collections.abc import Callable
from typing import Any, get_args

from ..errors import ProtocolError
from ..protocol import events
from ..protocol.files import LEAST_BYTES
from ..protocol.items import Item, expand_rows
from ..protocol.journal import MAX_RECORD_BYTES
from . import records
from .fields import MOST_TESTS, Fields, each, expect, indices, one_of, row, seconds, whole
from .fleet.machine import SETUP_PHASES, Phase
from .records import Record, Report

MOST_WORKERS = 64
# The agent cuts output at these sizes; a machine that sends far more is flooding.
LIVE_OUTPUT_BYTES = 64 << 20
LOGS_OUTPUT_BYTES = 8 << 20
LIVE_ARTIFACT_BYTES = 1 << 30
LOGS_ARTIFACT_BYTES = 8 << 20
JOURNAL_BYTES = 256 << 20


def artifact_limit(live: bool) -> int:
    return LIVE_ARTIFACT_BYTES if live else LOGS_ARTIFACT_BYTES


# Each container is far larger in memory than its two bytes of JSON.
_MOST_CONTAINERS = 1_000_000
_MACHINE_PHASES = tuple(phase.value for phase in (*SETUP_PHASES, Phase.COLLECTING))
_STEPS = (
    "boot",
    "check",
    "python",
    "clone",
    "install",
    "build",
    "framework",
    "gpu",
    "agent",
    "reuse",
)
# In all of a machine's listings. One that refers to the previous costs few bytes, but much work.
_MOST_ITEMS = 100 * MOST_TESTS


@functools.lru_cache(4096)
def _plain_pass(setup: int, call: int, teardown: int) -> tuple[Report, ...]:
    times = {"setup": setup, "call": call, "teardown": teardown}
    return tuple(Report(when, "passed", seconds(ms)) for when, ms in times.items())


def _with_verdict(reports: tuple[Report, ...]) -> tuple[Report, ...]:
    """A test needs a verdict, and a teardown report, with which JUnit closes its case."""
    own = [each for each in reports if each.subtest is None and each.outcome != "rerun"]
    body = [each for each in reports if each.when != "teardown" or each.outcome == "rerun"]
    teardowns = [each for each in own if each.when == "teardown"]
    if not any(each.when == "call" or each.outcome != "passed" for each in own):
        body.append(Report("call", "failed", message="pytest gave no outcome for this test."))
    failed = [each for each in teardowns if each.outcome != "passed"]
    return (*body, (failed or teardowns or [Report("teardown", "passed")])[-1])


class Validator:
    """Reads one machine's journal. Each kind of event has a method of the same name."""

    def __init__(self, local_root: str, mask: Callable[[str], str], artifact_bytes: int) -> None:
        self._fields = Fields(local_root, mask)
        self._bytes_left = JOURNAL_BYTES
        self._file_bytes_left = {"artifact": artifact_bytes, "file_part": artifact_bytes}
        self._written_bytes_left = events.MOST_WRITTEN_BYTES
        # Parts that came ahead of their event, by kind and worker.
        self._parts: dict[tuple[str, int], list[Any]] = {}
        # By worker: a collection whose `ended` is about to follow.
        self._ending: dict[int, records.Collected] = {}
        # The previous listing of the whole suite, to which the next may refer.
        self._items: tuple[Item, ...] = ()
        self._items_left = _MOST_ITEMS
        self._handlers: dict[str, Callable[[Any], Record | None]] = {
            "hello": self._hello,
            "phase": self._phase,
            "machine": self._machine,
            "log": self._log,
            "progress": self._progress,
            "failed": self._failed,
            "ready": self._ready,
            "end": lambda _: records.End(),
            "gpu_used": lambda _: records.GpuUsed(),
            "kept": self._kept,
            "part": self._part,
            "collected": self._collected,
            "pass": self._pass,
            "result": self._result,
            "released": self._released,
            "ended": self._ended,
            "output": self._text,
            "note": self._text,
            "debugger": self._debugger,
            "summary": self._summary,
            "bad_exit": self._bad_exit,
            "coverage": self._coverage,
            "artifact": self._file_part,
            "file_part": self._file_part,
            "changes": self._changes,
            "written": self._written,
        }

    def read(self, body: bytes) -> Record | None:
        """The record that this line completes, if any."""
        if len(body) > MAX_RECORD_BYTES:
            raise ProtocolError("a record past the size limit")
        if len(body) > _MOST_CONTAINERS and _containers_in(body) > _MOST_CONTAINERS:
            raise ProtocolError("a record with too many parts")
        event = expect(_from_json(body), dict)
        kind = expect(event.get("t"), str)
        if kind not in self._handlers:
            raise ProtocolError("an unknown kind of record")
        if kind not in self._file_bytes_left:
            # However small a record is, it takes some memory.
            self._bytes_left -= max(len(body), 64)
            if self._bytes_left < 0:
                raise ProtocolError(f"more than {JOURNAL_BYTES >> 20} MB of records")
        try:
            return self._handlers[kind](event)
        except KeyError as error:
            raise ProtocolError(f"a record without its {error}") from None

    # The machine.

    def _hello(self, event: events.Hello) -> Record:
        # A restart may have cut an event short.
        self._parts.clear()
        self._ending.clear()
        return records.Hello()

    def _phase(self, event: events.Phase) -> Record:
        return records.Phase(one_of(event["name"], _MACHINE_PHASES))

    def _machine(self, event: events.MachineInfo) -> Record:
        root = expect(event["root"], str)
        # A short root would let a machine inflate its text by having it replaced.
        if root.startswith("/") and len(root) > 8:
            self._fields.remote_root = root
        return records.MachineInfo(each(event["gpus"], self._fields.gpu)[:MOST_WORKERS])

    def _log(self, event: events.SetupLog) -> Record:
        return records.SetupLog(one_of(event["step"], _STEPS), self._fields.text(event["text"]))

    def _progress(self, event: events.SetupProgress) -> Record:
        return records.SetupProgress(self._fields.text(event["text"]))

    def _failed(self, event: events.Failed) -> Record:
        step, text = one_of(event["step"], _STEPS), self._fields.text(event["text"])
        return records.Failed(step, text, expect(event["host"], bool))

    def _ready(self, event: events.Ready) -> Record:
        listing = records.Listing(
            reports=self._collect_reports(0),
            warnings=self._take("warnings", 0),
            header=each(event["header"], self._fields.text),
        )
        return records.Ready(
            whole(event["workers"], MOST_WORKERS, 1),
            tuple(dict.fromkeys(self._take("files", 0))),
            listing,
            whole(event["skipped_files"], MOST_TESTS),
            self._status(event["status"]),
        )

    def _kept(self, event: events.Kept) -> Record:
        return records.Kept(self._fields.text(event["obstacle"]))

    # A worker's process.

    def _part(self, event: events.Part) -> None:
        fields, values = self._fields, event["values"]
        kind = one_of(event["of"], get_args(events.PartKind))
        kept = self._parts.setdefault((kind, _worker(event["w"])), [])
        if kind == "reports":
            kept += tuple(fields.reports(values, kept[-1] if kept else None))
        else:
            converters: dict[str, Callable[[Any], Any]] = {
                "files": _file_name,
                "rows": self._row,
                "chunks": _from_base64,
                "properties": fields.pair,
                "warnings": fields.warning,
            }
            kept += each(values, converters[kind])
        if len(kept) > MOST_TESTS:
            raise ProtocolError("too many parts for one record")

    def _row(self, value: object) -> Item | range:
        columns = expect(value, list)
        if columns and type(columns[0]) is int:
            return range(*(whole(end, len(self._items)) for end in row(columns, 2)))
        return self._fields.item(columns)

    def _take(self, kind: str, worker: int) -> tuple[Any, ...]:
        return tuple(self._parts.pop((kind, worker), ()))

    def _collect_reports(self, worker: int) -> tuple[Report, ...]:
        reports = self._take("reports", worker)
        if any(report.when != "collect" for report in reports):
            raise ProtocolError("a test's report during collection")
        return reports

    def _collected(self, event: events.Collected) -> Record | None:
        worker, digest = _worker(event["w"]), expect(event["digest"], str)
        if not re.fullmatch("[0-9a-f]{16}", digest):
            raise ProtocolError("a bad digest")
        file = None if event["file"] is None else _file_name(event["file"])
        listing = self._listing(event["listing"], worker) if "listing" in event else None
        if listing and not file:
            self._items = listing.items
        record = records.Collected(worker, file, digest, listing)
        if expect(event["ends"], bool):
            self._ending[worker] = record
            return None
        return record

    def _listing(self, listing: events.Listing, worker: int) -> records.Listing:
        expect(listing, dict)
        rows = self._take("rows", worker)
        size = sum(len(each) if isinstance(each, range) else 1 for each in rows)
        self._items_left -= size
        if size > MOST_TESTS or self._items_left < 0:
            raise ProtocolError("too many tests")
        return records.Listing(
            tuple(expand_rows(rows, self._items)),
            whole(listing["count"], MOST_TESTS),
            whole(listing["deselected"], 100 * MOST_TESTS),
            self._collect_reports(worker),
            self._take("warnings", worker),
            each(listing["header"], self._fields.text),
            each(listing["notes"], self._fields.text),
        )

    def _pass(self, event: events.Passed) -> Record:
        reports = _plain_pass(*(expect(ms, int) for ms in row(event["ms"], 3)))
        index = whole(event["i"], MOST_TESTS)
        return records.Result(_worker(event["w"]), index, reports, (), *_measures(event))

    def _result(self, event: events.Result) -> Record:
        worker = _worker(event["w"])
        numbers: tuple[tuple[str, float], ...] = ()
        # A test may collect too. What fails there is its error.
        reports = tuple(
            report._replace(when="teardown") if report.when == "collect" else report
            for report in self._take("reports", worker)
            if report.when != "collect" or report.outcome == "failed"
        )
        # A benchmark with a clock of its own can measure anything.
        with contextlib.suppress(ProtocolError):
            numbers = each(event.get("numbers", []), self._fields.named_number)
        return records.Result(
            worker,
            whole(event["i"], MOST_TESTS),
            _with_verdict(reports),
            self._take("warnings", worker),
            *_measures(event),
            numbers,
            "crowded" in event,
            "fatal" in event,
        )

    def _released(self, event: events.Released) -> Record:
        return records.Released(_worker(event["w"]), indices(event["tests"]))

    def _ended(self, event: events.Ended) -> Record:
        worker, status = _worker(event["w"]), self._status(event["status"])
        left_out = indices(event["left_out"])
        return records.Ended(worker, status, left_out, self._ending.pop(worker, None))

    def _status(self, status: events.Status | None) -> events.Status | None:
        if status is None:
            return None
        expect(status, dict)
        stop = None
        if (said := status["stop"]) is not None:
            expect(said, dict)
            one_of(said["reason"], get_args(events.StopReason))
            text, at_end = self._fields.text(said["text"]), expect(said["at_end"], bool)
            stop = events.EarlyStop(reason=said["reason"], text=text, at_end=at_end)
            if "before" in said:
                stop["before"] = whole(said["before"], MOST_TESTS)
        # As a shell sees them. A hook may set any number.
        code, implied = (expect(each, int) % 256 for each in (status["code"], status["implied"]))
        return events.Status(
            code=code, implied=implied, idle=expect(status["idle"], bool), stop=stop
        )

    # These decide nothing about who runs what.

    def _text(self, event: events.Text) -> Record:
        kind = records.Output if event["t"] == "output" else records.Note
        return kind(self._fields.text(event["text"]))

    def _debugger(self, event: events.Debugger) -> Record:
        state = one_of(event["state"], get_args(events.DebuggerState))
        return records.Debugger(whole(event["n"], 1 << 40), state, self._fields.text(event["text"]))

    def _summary(self, event: events.Summary) -> Record:
        worker, text = _worker(event["w"]), self._fields.text(event["text"])
        properties, warnings = self._take("properties", worker), self._take("warnings", worker)
        return records.Summary(worker, text, properties, warnings)

    def _bad_exit(self, event: events.BadExit) -> Record:
        text, code = self._fields.text(event["text"]), whole(event["code"], 255, 1)
        return records.BadExit(self._fields.name(event["file"]), text, code)

    def _coverage(self, event: events.Coverage) -> Record:
        return records.Covered(_file_name(event["path"]), each(event["points"], _coverage_point))

    def _file_part(self, event: events.Artifact | events.FilePart) -> Record:
        path, kind = _inner_path(event["path"]), event["t"]
        content, offset = _from_base64(event["data"]), whole(event["offset"], 1 << 40)
        self._file_bytes_left[kind] -= max(len(content), 1 if offset else LEAST_BYTES)
        if self._file_bytes_left[kind] < 0:
            raise ProtocolError("artifacts past the size limit")
        return (records.Artifact if kind == "artifact" else records.FilePart)(path, offset, content)

    def _changes(self, event: events.Changes) -> Record:
        return records.Changes(each(event["files"], _change))

    def _written(self, event: events.Written) -> Record:
        worker, files = _worker(event["w"]), None
        if packed := b"".join(self._take("chunks", worker)):
            content = _unpack(packed, self._written_bytes_left)
            self._written_bytes_left -= len(content)
            files = _split_files(content)
        idle, crashed = expect(event["idle"], bool), expect(event["crashed"], bool)
        return records.Written(worker, whole(event["n"], MOST_TESTS), files, idle, crashed)


def _containers_in(body: bytes) -> int:
    """How many lists and tables this JSON has. Brackets in a text, such as output, are none."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside = re.sub(rb'"[^"]*"', b"", unescaped)
    return outside.count(b"[") + outside.count(b"{")


def _from_json(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ProtocolError("a record that is not JSON") from None


def _from_base64(value: object) -> bytes:
    try:
        return base64.b64decode(expect(value, str), validate=True)
    except ValueError:
        raise ProtocolError("a file that is not base64") from None


def _unpack(packed: bytes, most: int) -> bytes:
    unpacker = zlib.decompressobj()
    with contextlib.suppress(zlib.error):
        content = unpacker.decompress(packed, most + 1)
        if unpacker.eof and len(content) <= most:
            return content
    raise ProtocolError("an output file that is damaged or past the size limit")


def _split_files(content: bytes) -> dict[str, bytes] | None:
    """None if there are too many."""
    header, _, rest = content.partition(b"\n")
    if sum(map(header.count, (b",", b"[", b"{"))) > _MOST_CONTAINERS:
        return None
    files, start = {}, 0
    for name, size in expect(_from_json(header), dict).items():
        files[_file_name(name)] = rest[start : start + whole(size, len(rest) - start)]
        start += size
    return files


def _worker(value: object) -> int:
    return whole(value, MOST_WORKERS - 1)


def _measures(data: events.Measures) -> tuple[int | None, float, bool]:
    peak = whole(data["mb"], 1 << 30) if "mb" in data else None
    return peak, seconds(data["cpu"]) if "cpu" in data else 0.0, "cold" in data


def _file_name(value: object) -> str:
    """Kept raw, since it goes back to the machines; it is made safe where it is printed."""
    name = expect(value, str)
    if not 0 < len(name) <= 4096 or "\0" in name:
        raise ProtocolError("an impossible file name")
    return name


def _inner_path(value: object) -> str:
    path = _file_name(value)
    if any(part in ("", ".", "..") for part in path.split("/")):
        raise ProtocolError("a file outside its folder")
    return path


def _change(value: object) -> records.Change:
    path, kind, digest = row(value, 3)
    kind = one_of(kind, ("sent", "written", "deleted"))
    return records.Change(_inner_path(path), kind, expect(digest, str))


def _coverage_point(value: object) -> tuple[int, ...]:
    point = each(value, lambda line: whole(line, 10_000_000, -10_000_000))
    if len(point) not in (1, 2):
        raise ProtocolError("neither a line nor an arc")
    return point
