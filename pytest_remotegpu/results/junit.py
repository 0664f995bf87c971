"""Reads and merges JUnit XML files, whoever wrote them."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from junitparser import Error, Failure, JUnitXml, Properties, Skipped, TestCase

from ..core.model import Variant
from ..errors import UsageError
from .failures import FIXTURE, kind_of
from .model import FAILING, NOT_RUN, Entry, variant_of

_DECLARATION = re.compile(r"\A\s*<\?xml\s[^>]*>")
# Some writers leave in the control characters that a test printed.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_OUR_CAUSE = re.compile(rf'(?:failed on setup with ")?({NOT_RUN}: .*?)"?\Z', re.DOTALL)
_CRASH_AT_EXIT = re.compile(r'failed on setup with "The test process .{,80} after its last test')
_IN_A_FIXTURE = re.compile(r'failed on (setup|teardown) with "')
_WITH_MODEL = re.compile(r"([^\[]*|.*\]) \[(\w[\w .+-]{0,59})\]")
_DEEPEST = 100
_NO_TEST = ("collection failure", "collection skipped", "internal error")


class _Builder(ElementTree.TreeBuilder):
    """Drops namespaces, and refuses what would exhaust the stack or the memory."""

    def __init__(self, path: Path, text: str) -> None:
        super().__init__()
        self._declares_entities = "<!ENTITY" in text
        self._path = path
        self._depth = 0

    def doctype(self, *_: object) -> None:
        if self._declares_entities:
            raise UsageError(f"{self._path} declares XML entities, which no JUnit file needs.")

    def start(self, tag: Any, attributes: Any, /) -> ElementTree.Element:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise UsageError(f"{self._path} is nested more than {_DEEPEST} deep.")
        return super().start(tag.rpartition("}")[2], attributes)

    def end(self, tag: str, /) -> ElementTree.Element:
        self._depth -= 1
        return super().end(tag.rpartition("}")[2])


def parse_junit(text: str, path: Path) -> ElementTree.Element:
    """The `<testsuites>` element.

    junitparser would parse with lxml where that is installed, and so with other limits.
    """
    parser = ElementTree.XMLParser(target=_Builder(path, text))
    try:
        root = ElementTree.fromstring(_NOT_XML.sub("\ufffd", _DECLARATION.sub("", text)), parser)
    except ElementTree.ParseError as error:
        raise UsageError(f"{path} is not well-formed XML ({error}). Was it cut short?") from None
    if root.tag not in ("testsuites", "testsuite"):
        raise UsageError(f"{path} is not JUnit XML: it holds <{root.tag:.40}>, not <testsuites>.")
    if root.tag == "testsuite" or root.find("testcase") is not None:
        suite, root = root, ElementTree.Element("testsuites")
        suite.tag = "testsuite"
        root.append(suite)
    for element in root.iter("testcase"):
        if "time" in element.attrib:
            element.set("time", repr(_seconds(element.attrib["time"])))
    return root


def _seconds(spelled: str) -> float:
    """A `time` attribute, which Java's tools write in their locale, as in `1.234,500`.

    They always write decimals, so the last comma or dot is the decimal point.
    """
    whole, point, decimals = spelled.replace(",", ".").rpartition(".")
    try:
        seconds = float(whole.replace(".", "") + point + decimals)
    except ValueError:
        return 0.0
    return seconds if math.isfinite(seconds) and seconds >= 0 else 0.0


def _outcome(case: TestCase, element: ElementTree.Element) -> tuple[str, Any]:
    results = case.result if len(element) else []
    for kind, outcome in ((Failure, "failed"), (Error, "error"), (Skipped, "skipped")):
        for result in results:
            if isinstance(result, kind):
                return "xfailed" if result.type == "pytest.xfail" else outcome, result
    status = element.get("status", "").lower()
    if status in ("fail", "failed", "failure", "error"):
        return "failed", None
    return "skipped" if status in ("notrun", "skipped", "disabled") else "passed", None


def _failure_kinds(element: ElementTree.Element) -> list[str]:
    kinds = []
    for result in element:
        phase, message = "call" if result.tag == "failure" else FIXTURE, result.get("message", "")
        if result.tag == "error" and (found := _IN_A_FIXTURE.match(message)):
            phase, message = found[1], message[found.end() :]
        if result.tag in ("failure", "error"):
            kinds.append(kind_of(phase, message))
    return list(dict.fromkeys(kinds))


def _entry(element: ElementTree.Element, suite: str) -> Entry:
    case = TestCase.fromelem(element)  # type: ignore[no-untyped-call]
    listed = case.child(Properties) if len(element) else None
    properties = {each.name: each.value for each in (listed if listed is not None else ())}
    outcome, result = _outcome(case, element)
    message = (result.message if result is not None else None) or ""
    classname, name = (case.classname or "").strip(), (case.name or "").strip()
    model, profile, gpu = map(properties.get, ("model", "profile", "gpu"))
    variant = Variant(model or "", profile or "")
    name = name.removesuffix(variant.name(""))
    # pytest gives no class name to the case that stands for a file, and names it after the file.
    whole_file = (
        message in _NO_TEST
        or bool(_CRASH_AT_EXIT.match(message))
        or (not classname and message.startswith("failed on setup with"))
    )
    # Other tools may give none to any case, and tell them apart by their suite and file.
    if not classname and name and not whole_file:
        classname = ".".join(filter(None, (suite, element.get("file"))))
    entry: Entry = {
        "nodeid": f"{classname}::{name}" if classname else name,
        "outcome": outcome,
        "duration_s": case.time or 0.0,
        "machine": properties.get("machine"),
        "gpu": None if gpu == "none" else gpu,
        "model": model,
        "profile": profile,
        "suite": suite,
        "whole_file": whole_file,
    }
    if outcome == "error" and (ours := _OUR_CAUSE.match(message)):
        entry["cause"] = ours[1]
        # A test that did not run may have no properties, and then only its name has the model.
        if not variant and (named := _WITH_MODEL.fullmatch(entry["nodeid"])):
            entry["nodeid"], entry["model"] = named.groups()
    if result is not None:
        entry["message"], entry["details"] = message, result.text or ""
    if outcome in FAILING:
        entry["failure_kinds"] = _failure_kinds(element)
    return entry


def _cases(parent: ElementTree.Element, suite: str = "") -> Iterator[Entry]:
    """`suite` has the names of the suites around `parent`, joined by dots."""
    for child in parent:
        if child.tag == "testcase":
            yield _entry(child, suite)
        else:
            name = child.get("name", "").strip() if child.tag == "testsuite" else ""
            yield from _cases(child, ".".join(filter(None, (suite, name))))


def entries_of(root: ElementTree.Element) -> list[Entry]:
    """An entry has `shares_name` if only its suite tells it from another on the same GPU."""
    # An interrupted pytest leaves an empty case without a name.
    entries = [each for each in _cases(root) if each["nodeid"] or each["outcome"] != "passed"]
    suites = defaultdict(set)
    for entry in entries:
        suites[_identity(entry)].add(entry["suite"])
    for entry in entries:
        if len(suites[_identity(entry)]) > 1:
            entry["shares_name"] = True
    for suite in root.iter("testsuite"):
        for error in (*suite.findall("error"), *suite.findall("failure")):
            entry = Entry(nodeid=suite.get("name", ""), outcome="error", whole_file=True)
            entry["message"], entry["details"] = error.get("message", ""), error.text or ""
            entries.append(entry)
    return entries


def _identity(entry: Entry) -> tuple[str, Variant, str | None]:
    return entry["nodeid"], variant_of(entry), entry.get("gpu")


def merge(roots: Iterable[ElementTree.Element]) -> ElementTree.Element:
    """Every suite keeps its name, host and properties. The totals are counted again."""
    merged = ElementTree.Element("testsuites")
    for root in roots:
        merged.extend(root.findall("testsuite"))
    JUnitXml.fromroot(merged).update_statistics()  # type: ignore[no-untyped-call, arg-type]
    return merged


def repeated(entries: Iterable[Entry]) -> list[str]:
    """The tests that have several results on one GPU model, under one profile."""
    counts = Counter(map(_identity, entries))
    return [key[0] for key, number in counts.items() if number > 1]
