"""What an honest plugin puts into pytest's objects is at worst its test's error."""

import pytest

TESTS = "def test_before(): pass\ndef test_odd(): pass\ndef test_after(): pass"
ON_REPORT = """
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if item.name == "test_odd" and call.when == "call": {}
    return report
"""
ON_ITEM = "def pytest_collection_modifyitems(items, config):\n    item = items[1]\n    {}"
REPORTS_EARLY = ON_ITEM.format(
    "config.hook.pytest_runtest_logreport("
    "report=pytest.TestReport('extra', item.location, {{}}, {!r}, 'why', 'call'))"
)
COLLECTS_LATE = """
def pytest_runtest_call(item):
    if item.name == "test_odd":
        item.ihook.pytest_collectreport(report=pytest.CollectReport("late", {!r}, "why", []))
"""
# As pytest-forked reports a test that has crashed.
ONLY_AN_UNKNOWN_PHASE = """
def pytest_runtest_protocol(item):
    if item.name == "test_odd":
        report = pytest.TestReport(item.nodeid, item.location, {}, "failed", "CRASHED", "???")
        item.ihook.pytest_runtest_logreport(report=report)
        return True
"""
MANY_PROPERTIES = """
@pytest.fixture(scope="session", autouse=True)
def _(record_testsuite_property):
    for n in range(1000): record_testsuite_property(str(n), "\\U0001f600" * 800)
"""
MANY_WARNINGS = """
import warnings
def pytest_sessionfinish():
    for n in range(2000): warnings.warn(f"{n:\\U0001f600>400}")
"""


def case(name, conftest, outcome, is_slow=True):
    return pytest.param(conftest, outcome, id=name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(
    ("conftest", "outcome"),
    [
        case(
            "sections that are no pairs",
            ON_REPORT.format("report.sections = [1]"),
            "failed",
            is_slow=False,
        ),
        case("a duration that is text", ON_REPORT.format("report.duration = 'long'"), "failed"),
        case("an outcome of its own", ON_REPORT.format("report.outcome = 'flaked'"), "failed"),
        case("a phase of its own", ONLY_AN_UNKNOWN_PHASE, "failed"),
        case("a skip without a reason", ON_REPORT.format("report.outcome = 'skipped'"), "skipped"),
        case("another id", ON_REPORT.format("report.nodeid = 'renamed'"), "passed"),
        case("a place without a line", ON_ITEM.format("item.location = None, 'x', 3"), "passed"),
        case(
            "a huge group",
            ON_ITEM.format("item.add_marker(pytest.mark.xdist_group('x' * 9_000_000))"),
            "passed",
        ),
        case("a pass while collecting", REPORTS_EARLY.format("passed"), "passed"),
        case("a test that fails to collect", COLLECTS_LATE.format("failed"), "error"),
        case("a test that collects a skip", COLLECTS_LATE.format("skipped"), "passed"),
    ],
)
def test_the_machine_stays_and_the_other_tests_pass(project, conftest, outcome):
    project.write(conftest=f"import pytest\n{conftest}", test_a=TESTS)
    result = project.local()
    assert list(result.outcomes.values()) == ["passed", outcome, "passed"], result
    assert (result.code, "is lost" in result.output) == (outcome in ("failed", "error"), False)
    assert outcome != "error" or "why" in result.output


@pytest.mark.slow
def test_a_failure_that_is_reported_while_collecting_stops_the_run(project):
    project.write(conftest=f"import pytest\n{REPORTS_EARLY.format('failed')}", test_a=TESTS)
    result = project.local()
    assert (result.code, result.outcomes) == (project.pytest().code, {"extra": "error"}), result


@pytest.mark.slow
def test_the_end_of_a_session_may_say_more_than_fits_in_a_record(project):
    project.write(conftest=f"import pytest\n{MANY_PROPERTIES}{MANY_WARNINGS}", test_a=TESTS)
    result = project.local("--disable-warnings")
    assert "3 passed, 2000 warnings" in result.output, result
    assert {each.name for each in result.suite.properties()} >= {*map(str, range(1000))}
