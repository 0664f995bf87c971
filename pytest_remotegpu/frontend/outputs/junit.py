"""Adjusts the JUnit file that pytest has written."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from xml.etree import ElementTree

_NOT_IN_XML = re.compile("[^\t\n\r\x20-\x7e\x80-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def path_of(option: str | None) -> Path | None:
    """The file of `--junitxml`, unless that names a device."""
    path = os.path.abspath(os.path.expanduser(os.path.expandvars(option or "")))
    return Path(path) if option and not path.startswith("/dev/") else None


def written_file(option: str | None) -> Path | None:
    """The file of `--junitxml`, if there is one that can be read back."""
    path = path_of(option)
    return path if path and path.is_file() else None


def join_split_cases(path: Path) -> None:
    """pytest gives two cases to a test that fails and then errors in teardown. Make them one.

    Viewers tell tests apart by name, and drop a second case or take it for a retry.
    """
    document = ElementTree.parse(path)
    for suite in document.iter("testsuite"):
        previous = None
        for case in suite.findall("testcase"):
            if (
                previous is not None
                and all(previous.get(key) == case.get(key) for key in ("classname", "name"))
                and previous.findall("failure")
                and case.findall("error")
            ):
                previous[:] = [*case.findall("properties"), *previous]
                previous.extend(each for each in case if each.tag != "properties")
                suite.remove(case)
            else:
                previous = case
        suite.set("tests", str(len(suite.findall("testcase"))))
    document.write(path, "utf-8", xml_declaration=True)


def _xml(text: str) -> str:
    return escape(_NOT_IN_XML.sub(lambda found: f"#x{ord(found[0]):02X}", text))


def append_errors(path: Path, prefix: str | None, errors: Sequence[tuple[str, str]]) -> None:
    """Add a case for each node id and its text, as pytest would. An XML library is too slow."""

    @functools.cache
    def classname(parents: str) -> str:
        file, *classes = parents.split("::")
        names = [prefix, file.replace("/", ".").removesuffix(".py"), *classes]
        return _xml(".".join(filter(None, names)))

    @functools.cache
    def error(text: str) -> str:
        message = _xml(f'failed on setup with "{text}"')
        return f'<error message="{message}">{_xml(text)}</error>'

    def case(nodeid: str, text: str) -> str:
        address, bracket, parameters = nodeid.partition("[")
        parents, _, name = address.rpartition("::")
        name = _xml(name + bracket + parameters)
        opening = f'<testcase classname="{classname(parents)}" name="{name}" time="0.000">'
        return f"{opening}{error(text)}</testcase>"

    start, closing, end = path.read_text("utf-8").rpartition("</testsuite>")
    for total in ("errors", "tests"):
        pattern = rf'(<testsuite\b[^>]* {total}=")(\d+)'
        start = re.sub(pattern, lambda m: f"{m[1]}{int(m[2]) + len(errors)}", start, count=1)
    cases = "".join(case(*each) for each in errors)
    path.write_text(start + cases + closing + end, "utf-8")
