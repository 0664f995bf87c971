"""Turns the JSON lines of one machine's journal into records, or finds that it misbehaves."""

from __future__ import annotations

import base64
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from ..errors import ProtocolError
from ..protocol.journal import MAX_RECORD_BYTES
from . import records
from .fields import MOST_TESTS, Fields, each, expect, one_of, positions, row, seconds, whole
from .fleet.machine import SETUP_PHASES, Phase
from .records import Record, Report, Warned

MOST_WORKERS = 64
# The agent cuts output at these sizes; a machine that sends far more is flooding.
LIVE_OUTPUT_BYTES = 64 << 20
LOGS_OUTPUT_BYTES = 8 << 20
LIVE_ARTIFACT_BYTES = 1 << 30
LOGS_ARTIFACT_BYTES = 8 << 20
JOURNAL_BYTES = 256 << 20
# Each container is far larger in memory than its two bytes of JSON.
_MOST_CONTAINERS = 1_000_000
_MACHINE_PHASES = tuple(phase.value for phase in (*SETUP_PHASES, Phase.COLLECTING))
_STEPS = ("boot", "check", "python", "clone", "install", "build", "framework", "gpu", "agent")
_ABORT_REASONS = ("usage", "exit", "interrupt", "fail", "internal")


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
    def __init__(self, local_root: str, mask: Callable[[str], str], artifact_bytes: int) -> None:
        self._fields = Fields(local_root, mask)
        self._bytes_left = JOURNAL_BYTES
        self._artifact_bytes_left = artifact_bytes
        # Parts that came ahead of their record, by kind and worker.
        self._parts: dict[tuple[str, int], list[Any]] = {}

    def read(self, body: bytes) -> Record | None:
        """The record that this line completes, if any."""
        if len(body) > MAX_RECORD_BYTES:
            raise ProtocolError("a record past the size limit")
        if len(body) > _MOST_CONTAINERS and body.count(b"[") + body.count(b"{") > _MOST_CONTAINERS:
            raise ProtocolError("a record with too many parts")
        try:
            data = expect(json.loads(body), dict)
        except (ValueError, RecursionError):
            raise ProtocolError("a record that is not JSON") from None
        kind = expect(data.get("t"), str)
        if kind != "artifact":
            # However small a record is, it takes some memory.
            self._bytes_left -= max(len(body), 64)
            if self._bytes_left < 0:
                raise ProtocolError(f"more than {JOURNAL_BYTES >> 20} MB of records")
        if "w" in data:
            return self._of_worker(kind, data, whole(data["w"], MOST_WORKERS - 1))
        return self._of_machine(kind, data)

    def _take(self, kind: str, worker: int) -> tuple[Any, ...]:
        return tuple(self._parts.pop((kind, worker), ()))

    def _keep(self, kind: str, worker: int, values: tuple[Any, ...]) -> None:
        kept = self._parts.setdefault((kind, worker), [])
        kept.extend(values)
        if len(kept) > MOST_TESTS:
            raise ProtocolError("too many parts for one record")

    def _collect_reports(self, worker: int) -> tuple[Report, ...]:
        reports = self._take("reports", worker)
        if any(report.when != "collect" for report in reports):
            raise ProtocolError("a test's report during collection")
        return reports

    def _of_worker(self, kind: str, data: dict[str, Any], worker: int) -> Record | None:
        fields = self._fields
        match kind:
            case "pass":
                times = (expect(ms, int) for ms in row(data.get("ms"), 3))
                position = whole(data.get("p"), MOST_TESTS)
                return records.Result(worker, position, _plain_pass(*times), (), *_measures(data))
            case "result":
                reports = self._take("reports", worker)
                if any(report.when == "collect" for report in reports):
                    raise ProtocolError("a collection's report as a test's")
                return records.Result(
                    worker,
                    whole(data.get("p"), MOST_TESTS),
                    _with_verdict(reports),
                    self._take("warnings", worker),
                    *_measures(data),
                    each(data.get("numbers", []), fields.named_number),
                    expect(data.get("crowded", False), bool),
                )
            case "collected":
                return self._collected(data, worker)
            case "started":
                return records.Started(worker)
            case "idle":
                return records.Idle(worker)
            case "yielded":
                return records.Yielded(worker, positions(data.get("positions")))
            case "tests":
                self._keep(kind, worker, each(data.get("rows"), fields.case))
            case "files":
                self._keep(kind, worker, each(data.get("values"), _file_name))
            case "warnings":
                self._keep(kind, worker, each(data.get("values"), fields.warning))
            case "reports":
                previous = (self._parts.get((kind, worker)) or [None])[-1]
                self._keep(kind, worker, tuple(fields.reports(data.get("values"), previous)))
            case _:
                raise ProtocolError("an unknown kind of record")
        return None

    def _collected(self, data: dict[str, Any], worker: int) -> Record:
        digest = expect(data.get("digest"), str)
        if not re.fullmatch("[0-9a-f]{16}", digest):
            raise ProtocolError("a bad digest")
        listing = None
        if data.get("listed"):
            cases = self._take("tests", worker)
            failed_before = positions(data.get("failed_before"))
            if failed_before and max(failed_before) >= len(cases):
                raise ProtocolError("a position past the end of its file")
            listing = records.Listing(
                cases,
                whole(data.get("count"), MOST_TESTS),
                whole(data.get("deselected"), MOST_TESTS),
                failed_before,
                self._collect_reports(worker),
                self._take("warnings", worker),
            )
        file = _file_name(data.get("file"))
        return records.Collected(worker, file, digest, listing, seconds(data.get("ms", 0)))

    def _of_machine(self, kind: str, data: dict[str, Any]) -> Record:
        fields = self._fields
        match kind:
            case "hello":
                self._parts.clear()  # A restart may have cut a record short.
                return records.Hello()
            case "phase":
                return records.Phase(one_of(data.get("name"), _MACHINE_PHASES))
            case "facts":
                root = expect(data.get("root"), str)
                # A short root would let a machine inflate its text by having it replaced.
                if root.startswith("/") and len(root) > 8:
                    fields.remote_root = root
                return records.MachineInfo(each(data.get("cards"), fields.card)[:MOST_WORKERS])
            case "log":
                step = one_of(data.get("step"), _STEPS)
                return records.SetupLog(step, fields.text(data.get("text")))
            case "gpu_used":
                return records.GpuUsed()
            case "kept":
                return records.Kept(fields.text(data.get("obstacle")))
            case "failed":
                step = one_of(data.get("step"), _STEPS)
                text = fields.text(data.get("text"))
                return records.Failed(step, text, expect(data.get("host"), bool))
            case "aborted":
                code = None if data.get("code") is None else whole(data["code"], 1 << 31, -255)
                reason = one_of(data.get("reason"), _ABORT_REASONS)
                return records.Aborted(reason, fields.text(data.get("text")), code)
            case "discovered":
                return records.Discovered(
                    tuple(dict.fromkeys(self._take("files", 0))),
                    whole(data.get("workers"), MOST_WORKERS, 1),
                    each(data.get("header"), fields.text),
                    whole(data.get("empty_code"), 255),
                    whole(data.get("skipped_files"), MOST_TESTS),
                    self._collect_reports(0),
                    self._take("warnings", 0),
                )
            case "output":
                return records.Output(fields.text(data.get("text")))
            case "note":
                return records.Note(fields.text(data.get("text")))
            case "closing":
                warnings: tuple[Warned, ...] = each(data.get("warnings", []), fields.warning)
                properties = each(data.get("properties", []), fields.pair)
                return records.Closing(fields.text(data.get("summary", "")), properties, warnings)
            case "bad_exit":
                text, code = fields.text(data.get("text")), whole(data.get("code"), 255, 1)
                return records.BadExit(fields.name(data.get("file")), text, code)
            case "coverage":
                points = each(data.get("points"), _coverage_point)
                return records.Covered(_file_name(data.get("path")), points)
            case "artifact":
                return self._artifact(data)
            case "end":
                return records.End()
        raise ProtocolError("an unknown kind of record")

    def _artifact(self, data: dict[str, Any]) -> Record:
        path = _file_name(data.get("path"))
        if any(part in ("", ".", "..") for part in path.split("/")):
            raise ProtocolError("an artifact outside its folder")
        try:
            content = base64.b64decode(expect(data.get("data"), str), validate=True)
        except ValueError:
            raise ProtocolError("an artifact that is not base64") from None
        offset = whole(data.get("offset"), 1 << 40)
        self._artifact_bytes_left -= max(len(content), 1 if offset else 4096)
        if self._artifact_bytes_left < 0:
            raise ProtocolError("artifacts past the size limit")
        return records.Artifact(path, offset, content)


def _measures(data: dict[str, Any]) -> tuple[int | None, float, bool]:
    peak = whole(data["mb"], 1 << 30) if "mb" in data else None
    return peak, seconds(data["cpu"]) if "cpu" in data else 0.0, "cold" in data


def _file_name(value: object) -> str:
    """Kept raw, since it goes back to the machines; it is made safe where it is printed."""
    name = expect(value, str)
    if not 0 < len(name) <= 4096 or "\0" in name:
        raise ProtocolError("an impossible file name")
    return name


def _coverage_point(value: object) -> tuple[int, ...]:
    point = each(value, lambda line: whole(line, 10_000_000, -10_000_000))
    if len(point) not in (1, 2):
        raise ProtocolError("neither a line nor an arc")
    return point
