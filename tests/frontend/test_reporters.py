"""What a machine attaches to a report reaches the reporters as data."""

import json

import pytest

from pytest_remotegpu.frontend.outputs.reporters import reporter_attributes
from tests.core.test_decode import result


def attributes(**fields):
    return reporter_attributes(result({"when": "call", "outcome": "passed", **fields}).reports[0])


@pytest.mark.parametrize(
    ("kind", "mime_type", "content", "expected"),
    [
        ("image", "image/png", "AAAA", ("image", "AAAA", "png")),
        ("image", "image/svg+xml", "AAAA", ("text", "AAAA", "text")),
        ("image", "image/png", "/etc/passwd.png", ("text", "/etc/passwd.png", "text")),
        ("image", "image/png", "https://a.invalid/b", ("url", "https://a.invalid/b", "")),
        (
            "url",
            None,
            'https://a.invalid/"><b>',
            ("url", "https://a.invalid/&quot;&gt;&lt;b&gt;", ""),
        ),
        ("url", None, "javascript:alert(1)", ("text", "javascript:alert(1)", "text")),
        ("text", "text/html", "hush \ud800", ("text", "*** \\ud800", "text")),
        ('"><b>', None, 5, ("text", "5", "text")),
    ],
)
def test_an_extra(kind, mime_type, content, expected):
    given = {"format_type": kind, "mime_type": mime_type, "content": content}
    (extra,) = attributes(extras=[json.dumps({**given, "extension": "/../x.py"})])["extras"]
    assert (extra["format_type"], extra["content"], extra["extension"]) == expected
    assert extra["mime_type"] != "text/html"


@pytest.mark.parametrize("text", ['{"content": "AA\n[... cut', "[" * 60 + "]" * 60, "5"])
def test_what_cannot_be_read_fails_no_test(text):
    found = attributes(extras=[text], details=text)
    assert "left out" in found.pop("extras")[0]["content"]
    assert not found


def test_details_of_the_wrong_shape_are_dropped():
    details = json.dumps({"call": [], "metadata": {"key": "hush"}, "other": {}})
    assert attributes(details=details) == {"_json_report_extra": {"metadata": {"key": "***"}}}
