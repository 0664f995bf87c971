"""Popular pytest plugins, each with a small project that uses it."""

import csv
import html
import json
import re
import textwrap
from collections.abc import Callable
from typing import NamedTuple

# The first test of a process waits for two more processes, so that the work is really divided.
DIVIDES = """
import os, pathlib, tempfile, time
def pytest_runtest_logstart():
    if run := os.environ.get("PYTEST_XDIST_TESTRUNUID"):
        mark = pathlib.Path(tempfile.gettempdir(), f"{run}-{os.getpid()}")
        until = time.monotonic() + 15 * (not mark.exists())
        mark.touch()
        while len([*mark.parent.glob(f"{run}-*")]) < 3 and time.monotonic() < until:
            time.sleep(0.1)
"""
MIXED = """
def test_passes(): pass
def test_fails(): assert 1 == 2
@pytest.mark.skip
def test_skipped(): pass
"""
FAILS_ONCE = "tries = []\n{mark}\ndef test_it():\n    tries.append(1)\n    assert len(tries) > 1\n"
FEATURE = """
Feature: NAME
    Scenario: Eating
        Given 3 apples
        Then 3 are left
    Scenario: Counting
        Given 3 apples
        Then 4 are left
"""
SCENARIOS = """
from pytest_bdd import given, parsers, scenarios, then
scenarios("NAME.feature")
@given(parsers.parse("{n:d} apples"), target_fixture="apples")
def _(n): return n
@then(parsers.parse("{n:d} are left"))
def _(apples, n): assert apples == n
"""
FIGURE = """
@pytest.mark.mpl_image_compare
def test_figure_NAME():
    from matplotlib import pyplot
    figure = pyplot.figure()
    figure.text(0.5, 0.5, "NAME")
    return figure
"""
DJANGO = {
    "pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = settings\npythonpath = .\n",
    "settings.py": """
        INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
        DATABASES = {
            "default": {"ENGINE": "django.db.backends.sqlite3", "TEST": {"NAME": "test.sqlite3"}}
        }
    """,
}


class Plugin(NamedTuple):
    files: dict[str, str]
    args: tuple[str, ...]
    # What must be equal besides the results, given the project's folder and the terminal's text.
    output: Callable[..., object]
    needs: tuple[str, ...]
    # Plain pytest's JUnit then has a case for each attempt, of which only the last is compared.
    retries: bool


def plugin(test, *args, files=(), output=lambda folder, text: None, needs=(), retries=False):
    """The project has `test`, and each file with NAME in its name, three times."""
    templates = {"test_NAME.py": "import os, pytest\n" + textwrap.dedent(test), **dict(files)}
    copies = {
        path.replace("NAME", name): text.replace("NAME", name) if "NAME" in path else text
        for path, text in templates.items()
        for name in "abc"
    }
    return Plugin({"conftest.py": DIVIDES, **copies}, args, output, needs, retries)


def from_json(name, pick):
    return lambda folder, text: pick(json.loads((folder / name).read_text()))


def contents(pattern):
    return lambda folder, text: {path.name: path.read_bytes() for path in folder.glob(pattern)}


def on_screen(pattern):
    return lambda folder, text: sorted(re.findall(pattern, text))


def _allure_results(folder, text):
    results = (json.loads(path.read_text()) for path in folder.glob("allure/*-result.json"))
    return sorted((each["fullName"], each["status"]) for each in results)


def _html_rows(folder, text):
    blob = re.search('data-jsonblob="([^"]*)"', (folder / "report.html").read_text())[1]
    tests = json.loads(html.unescape(blob))["tests"]
    return {
        name: [(row["result"], [extra["content"] for extra in row["extras"]]) for row in rows]
        for name, rows in tests.items()
    }


def _logged_reports(folder, text):
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    reports = (line for line in lines if line["$report_type"] == "TestReport")
    return sorted((each["nodeid"], each["when"], each["outcome"]) for each in reports)


def _csv_rows(folder, text):
    rows = csv.DictReader((folder / "tests.csv").read_text().splitlines())
    return sorted((row["id"], row["status"], row["markers"]) for row in rows)


PLUGINS = {
    "allure-pytest": plugin(MIXED, "--alluredir=allure", output=_allure_results),
    "flaky": plugin(FAILS_ONCE.format(mark="import flaky\n@flaky.flaky"), retries=True),
    "hypothesis": plugin(
        """
        from hypothesis import HealthCheck, given, settings, strategies
        @settings(deadline=None, database=None, suppress_health_check=[*HealthCheck])
        @given(strategies.integers(), strategies.text())
        def test_it(number, text):
            with open("NAME.seen", "a") as file: print(number, ascii(text), file=file)
        """,
        "--hypothesis-seed=1",
        output=contents("*.seen"),
    ),
    "pytest-asyncio": plugin(
        """
        import asyncio
        pytestmark, loops = pytest.mark.asyncio(loop_scope="module"), set()
        async def test_it(): loops.add(asyncio.get_running_loop())
        async def test_fails(): assert await asyncio.sleep(0)
        """
    ),
    "pytest-bdd": plugin(
        SCENARIOS,
        "--cucumberjson=cucumber.json",
        files={"NAME.feature": FEATURE},
        output=from_json(
            "cucumber.json",
            lambda features: {
                f["name"]: [e["steps"][-1]["result"]["status"] for e in f["elements"]]
                for f in features
            },
        ),
    ),
    "pytest-benchmark": plugin(
        "def test_it(benchmark): benchmark.pedantic(sum, [[1]], rounds=3)",
        "--benchmark-json=benchmarks.json",
        output=from_json(
            "benchmarks.json",
            lambda data: [(b["fullname"], b["stats"]["rounds"]) for b in data["benchmarks"]],
        ),
    ),
    "pytest-cases": plugin(
        """
        from pytest_cases import parametrize_with_cases
        def case_one(): return 1
        def case_zero(): return 0
        @parametrize_with_cases("number", cases=".")
        def test_it(number): assert number
        """,
        needs=("pytest<9",),
    ),
    "pytest-check": plugin(
        "def test_it(check):\n    check.equal(1, 2)\n    check.equal(3, 4)",
        output=on_screen(r"(?m)^FAILURE: .*"),
    ),
    "pytest-cov": plugin(
        "import library\ndef test_it(): library.name_of('NAME')",
        "--cov=library",
        "--cov-branch",
        "--cov-report=term-missing",
        files={
            "library.py": "def name_of(letter):\n"
            + "".join(f"    if letter == {name!r}:\n        return 1\n" for name in "abcd")
        },
        output=on_screen(r"(?m)^library.py .*"),
    ),
    "pytest-csv": plugin(MIXED, "--csv=tests.csv", output=_csv_rows),
    "pytest-dependency": plugin(
        """
        @pytest.mark.dependency()
        def test_first(): assert "NAME" != "b"
        @pytest.mark.dependency(depends=["test_a.py::test_first"], scope="session")
        def test_needs_another_file(): pass
        @pytest.mark.dependency(depends=["test_first"])
        def test_needs_this_file(): pass
        """
    ),
    "pytest-django": plugin(
        """
        def test_it(django_user_model):
            django_user_model.objects.create(username="one")
            assert django_user_model.objects.count() == 1
        """,
        "--nomigrations",
        files=DJANGO,
        needs=("django",),
    ),
    "pytest-env": plugin(
        "def test_it(): assert os.environ['COLOUR'] == 'red'",
        files={"pytest.ini": "[pytest]\nenv = COLOUR=red\n"},
    ),
    "pytest-forked": plugin(
        f"def test_crashes(): os.kill(os.getpid(), 11)\n{MIXED}", "--forked", needs=("pytest<9",)
    ),
    "pytest-html": plugin(
        "import pytest_html\n"
        f"def test_extra(extras): extras.append(pytest_html.extras.text('NAME'))\n{MIXED}",
        "--html=report.html",
        "--self-contained-html",
        output=_html_rows,
    ),
    "pytest-instafail": plugin(MIXED, "--instafail", output=on_screen("(?m)^E +assert 1 == 2")),
    "pytest-json-report": plugin(
        f"def test_data(json_metadata): json_metadata['shape'] = [1, 'NAME']\n{MIXED}",
        "--json-report",
        output=from_json(
            ".report.json",
            lambda data: {
                t["nodeid"]: (t["outcome"], t.get("metadata"), t["keywords"]) for t in data["tests"]
            },
        ),
    ),
    "pytest-mock": plugin(
        """
        def test_it(mocker):
            mocker.patch("os.getcwd")
            os.getcwd.assert_called_once()
        def test_restored(): assert os.path.isdir(os.getcwd())
        """
    ),
    "pytest-mpl": plugin(
        FIGURE, "--mpl-generate-hash-library=hashes.json", output=from_json("hashes.json", dict)
    ),
    "pytest-order": plugin(
        """
        import shared
        @pytest.mark.order("cba".index("NAME"))
        def test_it():
            shared.seen += "NAME"
            assert "cba".startswith(shared.seen)
        """,
        files={"shared.py": "seen = ''"},
    ),
    "pytest-random-order": plugin(MIXED, "--random-order"),
    "pytest-randomly": plugin(
        "import random\ndef test_it(): open('NAME.seen', 'w').write(str(random.random()))",
        "--randomly-seed=7",
        output=contents("*.seen"),
    ),
    "pytest-repeat": plugin(MIXED, "--count=2"),
    "pytest-reportlog": plugin(MIXED, "--report-log=log.jsonl", output=_logged_reports),
    "pytest-rerunfailures": plugin(
        FAILS_ONCE.format(mark="") + MIXED,
        "--reruns=1",
        output=on_screen(r"\d+ rerun"),
        retries=True,
    ),
    "pytest-split": plugin(MIXED, "--splits=2", "--group=1"),
    "pytest-sugar": plugin(MIXED, "--force-sugar", output=on_screen(r"\d+ (?:passed|failed)")),
    "pytest-timeout": plugin(
        "import time\n@pytest.mark.timeout(0.5, func_only=True)\n"
        f"def test_hangs(): time.sleep(60)\n{MIXED}"
    ),
    "syrupy": plugin(
        "@pytest.mark.parametrize('n', range(4))\ndef test_it(snapshot, n): assert n == snapshot",
        "--snapshot-update",
        output=contents("__snapshots__/*.ambr"),
    ),
}
