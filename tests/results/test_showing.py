"""The matrix tables, the summary and the page."""

import json
import re
from html.parser import HTMLParser

import pytest

from pytest_remotegpu.results.page import as_page
from pytest_remotegpu.results.tables import tables_of
from tests.results.samples import command, entry, machine, not_run, report, save

MATRIX = report(
    entry("b[16]", seconds=3, model="3090", numbers={"ms": 2.5}, peak_memory_mb=900),
    entry("b[8]", seconds=1, model="3090", numbers={"ms": 1.25}, peak_memory_mb=500),
    entry("fp8", "failed", 2, model="3090", machine="m2"),
    entry("tests/test_b.py", "skipped", model="3090"),
    entry("b[8]", seconds=0.5, model="A100", machine="m1", numbers={"ms": 0.5}),
    entry("fp8", model="A100", machine="m1"),
    entry("tests/test_b.py::t", model="A100", machine="m1"),
    not_run("b[16]", model="A100"),
    job={"settings": {"matrix": ["3090", "H100", "A100"]}},
    machines=[machine(f"m{n}", {}, model=m, cost_usd=0.25) for n, m in enumerate(["3090", "A100"])],
)


def test_the_matrix_tables():
    overview, machines, numbers, differing = tables_of(MATRIX)
    assert overview.headings[:5] == ["GPU", "passed", "failed", "skipped", "not run"]
    assert overview.rows == [
        ["3090", "2", "1", "1", "0", "6.00s", "2.00s / 3.00s / 4.00s", "900 MB", "$0.25"],
        ["H100", "0", "0", "0", "0", "", "", "", "$0.00"],
        ["A100", "3", "0", "0", "1", "0.50s", "0.50s / 0.50s / 0.50s", "", "$0.25"],
    ]
    assert machines.rows[0] == ["3090", "m0", "2", "4.00s", "1.00s", "2.00s", "3.00s"]
    assert numbers.rows == [
        ["tests/test_a.py::b[8]", "ms", "1.25", "", "0.5"],
        ["tests/test_a.py::b[16]", "ms", "2.5", "", ""],
    ]
    assert differing.rows == [
        ["tests/test_a.py::fp8", "failed", "", "passed"],
        ["tests/test_b.py::t", "skipped", "", "passed"],
    ]
    assert tables_of(report(entry("t"))) == []


FLEET = report(
    entry("t", "failed", 120, message="assert 1 == 2"),
    machines=[
        machine(
            "m0",
            {"pulling": 50, "installing": 30, "testing": 100, "ending": 20},
            workers=2,
            cost_usd=0.2,
        ),
        machine("m1", {"pulling": 40}, fate="lost: no sign of life", started_s=160, cost_usd=0.1),
    ],
    cost_usd=0.3,
)


def test_the_summary_says_where_time_and_dollars_went(tmp_path, capsys, monkeypatch):
    last = tmp_path / ".pytest_cache/v/remotegpu/report"
    last.parent.mkdir(parents=True)
    save(last, FLEET)
    monkeypatch.chdir(tmp_path)
    summary = json.loads(command(capsys, "report", "--json")[1])
    assert summary["outcomes"] == {"failed": 1}
    assert {kind: tuple(each.values()) for kind, each in summary["spent"].items()} == {
        "boot": (50, 0.05),
        "install": (30, 0.03),
        "tests": (60, 0.06),
        "idle": (60, 0.06),
        "lost": (40, 0.1),
    }
    code, output = command(capsys, "report", last)
    assert code == 0
    assert output.startswith("Failed: 1 failed; 2 machines, 1s, $0.30; exit code 1")
    assert re.search(r"tests/test_a.py::t +failed +m0 +assert 1 == 2", output)
    assert command(capsys, "report", last, "--html", last)[0] == 4
    assert command(capsys, "report", last, "--html", "out/run.html")[0] == 0
    page = (tmp_path / "out/run.html").read_text()
    assert '<i class="is-lost" style="left:80.000%;width:20.000%"' in page


def test_an_unknown_cost_is_not_shown_as_nothing(tmp_path, capsys):
    unpriced = {**MATRIX, "priced": False, "machines": [machine("m0", {"testing": 1})]}
    assert "$0" not in as_page(unpriced)
    assert "$0" not in command(capsys, "report", save(tmp_path / "report", unpriced))[1]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.texts.append(data)


def with_text(text):
    everywhere = {"gpu": text, "model": text}
    return report(
        entry(text, "failed", machine=text, message=text, details=text, **everywhere),
        entry("t", numbers={text: 1}, flaky=[{"message": text}], **everywhere),
        job={"args": [text], "image": text, "commit": text, "settings": {"provider": text}},
        machines=[machine(text, {text: 1}, fate=text, **everywhere)],
        problems=[text],
        regressions={"baseline": text, "notes": [text]},
    )


@pytest.mark.parametrize("text", ["</script><img src=x>", '" onclick="x', "<!--<script>", "&lt;"])
def test_text_stays_text_on_the_page(text):
    page, harmless = Page(as_page(with_text(text))), Page(as_page(with_text("a")))
    assert (page.tags, page.attributes) == (harmless.tags, harmless.attributes)
    assert not {"src", "href"} & page.attributes
    (data,) = (json.loads(each) for each in page.texts if each.startswith('{"tables"'))
    assert data["failures"][0][3:] == [text, text]
    assert text in page.texts


def test_the_page_has_no_element_per_test_and_bounded_failure_text():
    def page(tests):
        long = "x" * 100_000 + "\ud800"
        return as_page(report(*(entry(f"t{n}", "failed", details=long) for n in range(tests))))

    large = page(520)
    assert len(large.encode()) < 10_200_000
    assert large.count("<") == page(1).count("<")
