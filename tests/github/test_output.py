"""What the plugin tells the runner: commands, annotations and the summary."""

import json
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from pytest_remotegpu.github import summary as summaries
from pytest_remotegpu.github.commands import LARGEST_SUMMARY
from pytest_remotegpu.github.event import read_event
from pytest_remotegpu.github.output import GitHubOutput
from pytest_remotegpu.results.tables import Table
from tests.github.reports import failure, machine, passed, run_report
from tests.simulators.github.log import read_log

PIECES = [
    *("\n", "\r", "\n\n", "    ", "\x1b[31m", "\x85", "\u2028", "\ud800", "%0A", ",line=1", "é"),
    *("::error::forged", "::endgroup::", "##[error]forged", "::add-mask::a", "</pre>", "</code>"),
    *("<img src=x>", "<!--", "[a](b)", "![a](b)", "`", "```", "|", "# a", "**a**", "_a_", "&lt;"),
    *("@someone", "#12", "www.example.invalid", ":tada:"),
]
hostile = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


class Page(HTMLParser):
    """The summary as a Markdown renderer leaves it."""

    def __init__(self, markdown):
        super().__init__()
        self.tags, self.open, self.literal, self.prose = set(), [], [], []
        self.feed(MarkdownIt("commonmark").enable("table").render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.open += [] if tag == "br" else [tag]

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        (self.literal if {"code", "pre"} & set(self.open) else self.prose).append(data)


@pytest.fixture
def finish(tmp_path, monkeypatch):
    """Returns the log as the runner reads it, and the summary."""
    path = tmp_path / "summary"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path))
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))

    def run(report, rootdir=tmp_path, logs=(), before=""):
        lines = []
        path.write_text(before)
        output = GitHubOutput(lines.append)
        for each in logs:
            output.setup_log(*each)
        output.finish(report, rootdir)
        return read_log("\n".join(lines)), path.read_text()

    return run


def test_a_failure_is_marked_where_the_repository_has_it(finish, tmp_path):
    (tmp_path / "checkout/.git").mkdir(parents=True)
    test = failure("t/a,b.py::test[x:1]", ["t/a,b.py", 7], message="\x1b[31m50%\nof 2\x1b[0m")
    log, _ = finish(run_report(1, test, passed("t/c.py::test")), tmp_path / "checkout/package")
    place = {"file": "package/t/a,b.py", "line": "7", "title": "t/a,b.py::test[x:1]"}
    assert log.annotations == [("error", place, "50%\nof 2")]


@pytest.mark.parametrize("path", ["../outside.py", "/usr/lib/python3/os.py"])
def test_a_place_outside_the_repository_is_left_out(finish, path):
    log, _ = finish(run_report(1, failure("a.py::test", [path, 3])))
    assert log.annotations[0].properties == {"title": "a.py::test"}


def test_the_cases_of_one_line_leave_room_for_other_lines(finish):
    cases = [failure(f"a.py::test[{n}]", ["a.py", 1]) for n in range(50)]
    others = [failure(f"b.py::test_{n:02}", ["b.py", n + 1]) for n in range(20)]
    log, _ = finish(run_report(1, *cases, *others, problems=["2 tests did not run: no offers"]))
    assert [each.name for each in log.annotations] == ["error"] * 7 + ["notice"]
    assert log.annotations[0].message == "2 tests did not run: no offers"
    assert log.annotations[1].message.endswith("and 44 more")
    assert log.annotations[2].properties["file"] == "b.py"
    assert "70 tests failed" in log.annotations[-1].message


def test_known_and_flaky_tests_are_warnings(finish):
    known = failure("a.py::old", ["a.py", 2], known=True, model="A100")
    flaky = passed("b.py::test", flaky=[{"machine": "m0", "gpu": "T4", "message": "timed out"}])
    log, text = finish(run_report(0, known, flaky))
    assert [(each.name, each.properties["title"]) for each in log.annotations] == [
        ("warning", "Flaky: b.py::test"),
        ("warning", "Known failure: a.py::old [A100]"),
    ]
    assert "no new failures" in text
    assert "<td>m0 T4</td><td>timed out</td>" in text


@pytest.mark.parametrize("code", [1, 2, 3, 4, 5, 42])
def test_only_exit_code_0_looks_green(finish, code):
    assert "✅" not in finish(run_report(code, passed("a.py::test")))[1]


def test_the_summary_has_totals_machines_and_the_head_commit(finish, monkeypatch, tmp_path):
    event = tmp_path / "event"
    event.write_text(json.dumps({"pull_request": {"number": 4, "head": {"sha": "abcdef12" * 5}}}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(event))
    monkeypatch.setenv("GITHUB_SHA", "0" * 40)
    unrun = {**passed("a.py::late"), "outcome": "error", "cause": "not run: no offers"}
    machines = [machine(), machine(id="m1", instance="7002", gone=False)]
    job = {"settings": {"account": "a"}}
    log, text = finish(run_report(3, passed("a.py::test"), unrun, machines=machines, job=job))
    assert "<b>1 error, 1 passed</b> · 2 machines · 1m30s · $0.041 · <code>abcdef1</code>" in text
    assert "<td>m0</td><td>RTX 4090</td><td>$0.15</td><td>1m20s</td><td>$0.02</td>" in text
    assert "Failures" not in text
    assert "still billing: 7002" in text
    assert log.annotations[0].message.endswith(
        "7002. Run: remotegpu reap --provider=vast --account=a"
    )


def test_a_setup_log_is_one_group(finish):
    log, _ = finish(run_report(0), logs=[("m0", "install", "one\ntwo\n"), ("m1", "boot", " \n")])
    assert log.groups == {"m0: install": ["one", "two"]}


def test_the_runner_obeys_nothing_during_the_run():
    lines = []
    output = GitHubOutput(lines.append)
    lines.append("::error::forged")
    output.setup_log("m0", "boot", "up")
    lines.append("##[error]forged")
    assert read_log("\n".join(lines)).annotations == []


@settings(max_examples=40)
@given(text=hostile)
def test_remote_text_is_neither_a_command_nor_markup(finish, monkeypatch, text):
    monkeypatch.setattr(summaries, "tables_of", lambda report: [Table(text, [text], [[text]])])
    test = failure(text, [text, 1], message=text, details=text, gpu=text)
    report = run_report(1, test, machines=[machine(gpu=text, fate=text)], problems=[text])
    log, markdown = finish(report, logs=[(text, text, text + ".")])
    assert [each.name for each in log.commands] == ["group", "endgroup", "error", "error"]
    page = Page(markdown)
    ours = {"h3", "h4", "p", "b", "br", "code", "pre", "details", "summary"}
    assert page.tags == ours | {"table", "tr", "th", "td"}
    assert not page.open
    assert not [word for word in ("@", "#", "www.", ":tada:") if word in "".join(page.prose)]


def test_a_traceback_is_shown_as_it_is(finish):
    details = "def test():\n\n>   assert a < b & c\nE   **no** `x` </pre>"
    _, markdown = finish(run_report(1, failure("a.py::test", ["a.py", 1], details=details)))
    assert details in Page(markdown).literal


@pytest.mark.parametrize("before", [0, LARGEST_SUMMARY - 20_000, LARGEST_SUMMARY - 200])
def test_a_huge_run_fits_with_what_the_step_has_written(finish, monkeypatch, before):
    rows = [[f"a.py::test[{number}]", "€" * 400] for number in range(5000)]
    monkeypatch.setattr(summaries, "tables_of", lambda report: [Table("Slower", ["A", "B"], rows)])
    tests = [failure(name, ["a.py", 1], details="<€" * 5000) for name, _ in rows]
    _, text = finish(run_report(1, *tests), before="x" * before)
    assert len(text.encode()) <= LARGEST_SUMMARY
    assert "5000 failed" in text
    assert ("more, in the run report" in text) == (before < LARGEST_SUMMARY - 200)


def test_a_summary_that_cannot_be_written_is_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "missing/summary"))
    lines = []
    GitHubOutput(lines.append).finish(run_report(0), tmp_path)
    assert "was not written" in read_log("\n".join(lines)).annotations[0].message


@pytest.mark.parametrize("payload", ["", "[]", '{"pull_request": null}', '{"pull_request": [1]}'])
def test_an_odd_payload_is_no_pull_request(monkeypatch, tmp_path, payload):
    (tmp_path / "event").write_text(payload)
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event"))
    event = read_event()
    assert (event.pull_request, event.from_fork, event.on_default_branch) == (None, False, False)
