"""Checks single values in the JSON of a machine, which is untrusted."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar, cast

from ..errors import ProtocolError
from ..protocol import events
from ..protocol.ids import from_ranges
from ..protocol.items import Extra, Item
from ..protocol.requirements import NO_REQUIREMENTS, Requirements
from ..text import make_safe
from .records import Gpu, Report, Warned

T = TypeVar("T")

MOST_TESTS = 2_000_000
_YEAR_MS = 32_000_000_000
_DEEPEST = 50
# GitHub Actions obeys a line that begins with one of its commands. No Python name has a hyphen.
_WORKFLOW_COMMAND = re.compile(
    r"(?i)\s*::(?!(?!(error|warning|notice|debug|(end)?group|echo)\b)\w+(\[|::|$))"
)
_OUTCOMES = ("passed", "failed", "skipped")


def expect(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise ProtocolError(f"{type(value).__name__} in place of {kind.__name__}")
    return value


def whole(value: object, most: int, least: int = 0) -> int:
    if not least <= expect(value, int) <= most:
        raise ProtocolError("a number out of range")
    return expect(value, int)


def seconds(milliseconds: object) -> float:
    return whole(milliseconds, _YEAR_MS) / 1000


def one_of(value: object, allowed: tuple[str, ...]) -> str:
    if expect(value, str) not in allowed:
        raise ProtocolError(f"a word other than {', '.join(allowed)}")
    return expect(value, str)


def row(value: object, length: int) -> list[Any]:
    if len(expect(value, list)) != length:
        raise ProtocolError("a list of the wrong length")
    return expect(value, list)


def each(values: object, convert: Callable[[Any], T]) -> tuple[T, ...]:
    return tuple(map(convert, expect(values, list)))


def indices(ranges: object) -> tuple[int, ...]:
    pairs = each(ranges, lambda pair: [whole(end, MOST_TESTS) for end in row(pair, 2)])
    if sum(abs(stop - start) for start, stop in pairs) > MOST_TESTS:
        raise ProtocolError("too many tests")
    return tuple(from_ranges(pairs))


def number(value: object, least: float = 0.0, most: float = 1e9) -> float:
    if type(value) not in (int, float) or not least <= value <= most:  # type: ignore[operator]
        raise ProtocolError("a number out of range")
    return float(value)  # type: ignore[arg-type]


def _needs(value: object) -> Requirements:
    vram, gpus, capability, exclusive = row(value, 4)
    return Requirements(
        number(vram), whole(gpus, 99, 1), number(capability), expect(exclusive, bool)
    )


def _line(value: object) -> int:
    return 0 if value is None else whole(value, 1 << 31, -2)


class Fields:
    """The converters that yield text: secrets masked, paths made local, controls made visible."""

    def __init__(self, local_root: str, mask: Callable[[str], str]) -> None:
        self.local_root = local_root
        self.remote_root = local_root
        self.mask = mask

    def text(self, value: object) -> str:
        return make_safe(self.mask(expect(value, str)).replace(self.remote_root, self.local_root))

    def name(self, value: object) -> str:
        """Text for one line. Paths stay as they are, because an id must be found again."""
        return make_safe(self.mask(expect(value, str)).replace("\n", "\\n").replace("\r", "\\r"))

    def nodeid(self, value: object) -> str:
        """An id begins with `::` if its module is outside the rootdir."""
        name = self.name(f"x{expect(value, str)}")[1:]
        return self.name(value) if _WORKFLOW_COMMAND.match(name) else name

    def optional(
        self,
        data: events.Report,
        key: Literal["traceback", "message", "coloured", "wasxfail", "subtest"],
    ) -> str | None:
        return self.text(data[key]) if key in data else None

    def data(self, value: object) -> str:
        """JSON of any shape, with all its text made safe. `null` if it was cut, or is too deep."""
        try:
            return json.dumps(self._safe(json.loads(expect(value, str)), _DEEPEST))
        except (ValueError, RecursionError):
            return "null"

    def _safe(self, value: object, depth: int) -> object:
        if not depth:
            raise RecursionError
        if isinstance(value, list):
            return [self._safe(each, depth - 1) for each in value]
        if isinstance(value, dict):
            return {self.text(key): self._safe(each, depth - 1) for key, each in value.items()}
        return self.text(value) if isinstance(value, str) else value

    def pair(self, value: object) -> tuple[str, str]:
        title, text = row(value, 2)
        return self.name(title), self.text(text)

    def place(self, value: object) -> tuple[str, int, str]:
        path, line, message = row(value, 3)
        return self.name(self.text(path)), _line(line), self.text(message)

    def named_value(self, pair: object) -> tuple[str, object]:
        name, value = row(pair, 2)
        if type(value) is int:
            return self.name(name), whole(value, 1 << 63, -(1 << 63))
        if type(value) is bool or (type(value) is float and math.isfinite(value)):
            return self.name(name), value
        return self.name(name), self.text(value)

    def item(self, value: object) -> Item:
        columns = expect(value, list)
        raw_id, line, raw_extra = row(columns if len(columns) > 2 else [*columns, {}], 3)
        nodeid, extra = self.nodeid(raw_id), cast(Extra, expect(raw_extra, dict))
        file, _, name = nodeid.partition("::")
        base, bracket, parameters = name.partition("[")
        return Item(
            nodeid,
            self.name(extra["path"]) if "path" in extra else file,
            None if line is None else _line(line),
            self.name(extra["domain"])
            if "domain" in extra
            else base.replace("::", ".") + bracket + parameters,
            each(extra["ties"], lambda tie: expect(tie, str)) if "ties" in extra else (),
            _needs(extra["needs"]) if "needs" in extra else NO_REQUIREMENTS,
            "failed_before" in extra,
            each(extra["tree"], self.pair) if "tree" in extra else (),
        )

    def gpu(self, value: object) -> Gpu:
        name, memory, capability = row(value, 3)
        return Gpu(self.name(name)[:60], whole(memory, 1 << 30), number(capability))

    def named_number(self, pair: object) -> tuple[str, float]:
        name, value = row(pair, 2)
        return self.name(name), number(value)

    def warning(self, value: object) -> Warned:
        data = cast(events.Warned, expect(value, dict))
        return Warned(
            self.text(data.get("message")),
            self.name(data.get("category")),
            self.name(self.text(data.get("path"))),
            _line(data.get("line")),
            self.text(data.get("source")),
            one_of(data.get("when"), ("config", "collect", "runtest")),
            self.name(data.get("nodeid")),
        )

    def reports(self, values: object, previous: Report | None) -> Iterator[Report]:
        """A report may refer to the sections of the one before it.

        Any plugin can put anything into a report. That is its test's error, and not the machine's.
        """
        for value in expect(values, list):
            data = cast(events.Report, expect(value, dict))
            try:
                previous = self._report(data, previous.sections if previous else ())
            except ProtocolError as error:
                when = "collect" if data.get("when") == "collect" else "call"
                previous = Report(when, "failed", message=f"Its report cannot be read: {error}.")
            yield previous

    def _report(self, data: events.Report, earlier: tuple[tuple[str, str], ...]) -> Report:
        when = one_of(data.get("when"), ("collect", "setup", "call", "teardown"))
        collecting = when == "collect"
        outcome = one_of(data.get("outcome"), _OUTCOMES if collecting else (*_OUTCOMES, "rerun"))
        traceback, message = self.optional(data, "traceback"), self.optional(data, "message")
        skip = self.place(data["skip"]) if "skip" in data else None
        # pytest does not count a failure that has this.
        wasxfail = self.optional(data, "wasxfail") if outcome != "failed" else None
        # pytest's reporters insist on a reason of the right shape.
        if outcome == "skipped" and not skip and (wasxfail is None or collecting):
            skip = ("", 0, message or traceback or "Skipped")
        if outcome == "failed" and traceback is None:
            skip, message = None, message or (skip[2] if skip else "failed")
        status = None
        if "status" in data:
            category, letter, word = map(self.name, row(data["status"], 3))
            fits = {
                "skipped": outcome == "skipped" and skip is not None,
                "xfailed": wasxfail is not None,
                "xpassed": wasxfail is not None,
                "warnings": False,
                "deselected": False,
            }
            status = (category, letter, word) if fits.get(category, True) else None
        repeated = earlier[: whole(data.get("repeats", 0), MOST_TESTS)]
        return Report(
            when,
            outcome,
            seconds(data.get("ms", 0)),
            self.name(data.get("nodeid", "")) if collecting else "",
            traceback,
            self.optional(data, "coloured"),
            self.place(data["crash"]) if "crash" in data else None,
            message,
            skip if outcome == "skipped" else None,
            each(data.get("keywords", []), self.name),
            (repeated + each(data.get("sections", []), self.pair))[:1000],
            None if collecting else wasxfail,
            each(data.get("properties", []), self.named_value),
            self.optional(data, "subtest"),
            status,
            each(data.get("extras", []), self.data),
            self.data(data["details"]) if "details" in data else "",
            "no_phase" in data and (when, outcome) == ("call", "failed"),
        )
