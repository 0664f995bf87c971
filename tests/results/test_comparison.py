import json
import random
from pathlib import Path

import pytest

from pytest_remotegpu.results.baseline import Baseline
from pytest_remotegpu.results.comparison import LISTS, Comparison
from tests.results.samples import command, entry, not_run, report, save


def changes(before, after, **more):
    found = Comparison(report(*before), by_nodeid=True).changes(report(*after, **more))
    names = {key: [each["nodeid"].rpartition("::")[2] for each in found[key]] for key in LISTS}
    return {key: value for key, value in names.items() if value}


@pytest.mark.parametrize(
    ("before", "after", "listed"),
    [
        ("passed", "passed", None),
        ("passed", "failed", "new_failures"),
        ("skipped", "error", "new_failures"),
        ("xfailed", "failed", "new_failures"),
        (None, "failed", "new_failures"),
        ("not run", "error", "new_failures"),
        ("failed", "failed", "still_failing"),
        ("failed", "error", "new_failures"),
        ("error", "passed", "fixed"),
        ("not run", "passed", None),
        ("failed", "skipped", "newly_skipped"),
        ("passed", "xfailed", "newly_skipped"),
        ("skipped", "skipped", None),
        (None, "skipped", None),
        ("failed", "not run", None),
        ("passed", None, "gone"),
    ],
)
def test_each_change_of_outcome(before, after, listed):
    def run(word):
        return [not_run("t") if word == "not run" else entry("t", word)] if word else []

    assert changes(run(before), run(after)) == ({listed: ["t"]} if listed else {})


def test_a_file_that_has_no_results_of_its_own():
    tests, file = [entry("t"), entry("u", "skipped")], "tests/test_a.py"
    broken = [entry(file, "error")]
    assert changes(tests, [entry(file, "skipped")]) == {"newly_skipped": ["t"]}
    assert changes(tests, broken) == {"new_failures": [file]}
    assert changes(broken, broken) == {"unexcused": [file]}
    assert changes(broken, tests) == {"fixed": [file]}
    assert changes(tests, [not_run(file)]) == changes([not_run(file)], []) == {}
    assert changes(tests, tests[:1], stopped_early=True) == {}


def test_a_failure_is_known_only_on_its_own_gpu():
    def on(model, outcome):
        return entry("t", outcome, model=model, gpu=model)

    comparison = Comparison(report(on("A100", "failed"), on("RTX 4090", "passed")), True)
    assert comparison.is_known(on("NVIDIA a100", "failed"))
    assert not comparison.is_known(on("RTX 4090", "failed"))
    assert not comparison.is_known(on("H100", "failed"))
    assert Comparison(report(on("A100", "failed")), True).is_known(on("H100", "failed"))


def test_each_profile_is_compared_with_itself():
    def under(profile, name, outcome="passed", seconds=0.0):
        return entry(name, outcome, seconds, profile=profile)

    before = [under("old", "t", "failed"), under("new", "t"), under("old", "only", "failed")]
    before += [under(profile, "u") for profile in ("old", "new")]
    comparison = Comparison(report(*before), True)
    assert comparison.is_known(under("old", "t", "failed"))
    for unknown in (("new", "t"), ("third", "t"), ("new", "only"), (None, "t")):
        assert not comparison.is_known(under(*unknown, "failed"))
    found = comparison.changes(report(*before[:-1]))
    assert [(each["nodeid"][-1], each["profile"]) for each in found["gone"]] == [("u", "new")]
    assert changes([under("old", "t", seconds=1)], [under("new", "t", seconds=9)]) == {}


def test_a_version_1_report_serves_every_profile():
    baseline = Baseline(Path(__file__).parents[1] / "data/v1/report.json")
    after = [{**each, "profile": name} for each in baseline.report["tests"] for name in "ab"]
    failed = sum(each["outcome"] == "failed" for each in after)
    found = baseline.comparison(None).changes(report(*after))
    assert len(found["still_failing"]) >= failed > 0
    assert not found["new_failures"] + found["gone"]


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        (["a", "b"], ["b"], None),
        (["a"], ["b"], ["subtest"]),
        (["unnamed"], ["unnamed", "unnamed"], ["subtest"]),
        ([""], ["", "a"], ["subtest"]),
        (["a"], [""], ["call"]),
        (None, ["a"], None),
    ],
)
def test_each_subtest_is_known_by_itself(before, after, new):
    old, now = (entry("a.py::t", "failed", failed_subtests=each) for each in (before, after))
    found = Comparison(report(old), True).changes(report(now))["new_failures"]
    assert [each["new_kinds"] for each in found] == ([new] if new else [])


def failing(name, *kinds):
    return entry(f"test_a.py::{name}", "failed", failure_kinds=list(kinds))


@pytest.mark.parametrize(
    ("before", "after", "new"),
    [
        ("call", "call", None),
        ("call teardown", "call", None),
        ("call", "call teardown", ["teardown"]),
        ("call", "crash", ["crash"]),
        ("crash", "timeout", ["timeout"]),
        ("setup", "teardown", ["teardown"]),
        ("fixture", "teardown", None),
        ("setup", "fixture", None),
        ("fixture", "setup teardown", ["teardown"]),
    ],
)
def test_a_known_failure_excuses_only_its_own_kind(before, after, new):
    comparison = Comparison(report(failing("t", *before.split())), True)
    found = comparison.changes(report(failing("t", *after.split())))["new_failures"]
    assert [each["new_kinds"] for each in found] == ([new] if new else [])


@pytest.mark.parametrize("name", ["report.json", "junit.xml"])
def test_what_the_first_release_wrote_is_a_baseline(name):
    comparison = Baseline(Path(__file__).parents[1] / "data/v1" / name).comparison(None)
    for kind in ("call", "setup", "crash"):
        known = [
            each
            for each in ("call", "setup", "crash", "timeout")
            if comparison.is_known(failing(f"test_{kind}", each))
        ]
        assert known == [kind]
        assert not comparison.is_known(failing(f"test_{kind}", kind, "teardown"))


def junit(path, **suites):
    body = "".join(
        f'<testsuite name="{name}">{cases}</testsuite>' for name, cases in suites.items()
    )
    return save(path, f"<testsuites>{body}</testsuites>")


def case(*results, classname="a"):
    return f'<testcase classname="{classname}" name="forward">{"".join(results)}</testcase>'


FAILURE = '<failure message="assert 0"/>'
TEARDOWN = """<error message='failed on teardown with "OSError"'/>"""


@pytest.mark.parametrize(
    ("after", "kind"),
    [
        (case(FAILURE) + case(TEARDOWN), "teardown"),
        (case(FAILURE, TEARDOWN), "teardown"),
        (case('<failure message="the test process was killed by SIGABRT"/>'), "crash"),
        (case("""<error message="failed on setup with &quot;worker 'gw0' crashed"/>"""), "crash"),
        (case('<failure message="Failed: Timeout (&gt;1.0s) from pytest-timeout."/>'), "timeout"),
    ],
)
def test_kinds_of_failure_in_junit(tmp_path, capsys, after, kind):
    before, after = junit(tmp_path / "a", s=case(FAILURE)), junit(tmp_path / "b", s=after)
    code, output = command(capsys, "compare", before, after)
    assert (code, f"(new: {kind})" in output) == (1, True), output
    assert command(capsys, "compare", after, after)[0] == 0


@pytest.mark.parametrize("classname", ["", "Layer"])
@pytest.mark.parametrize("attention_before", [None, ""])
def test_junit_cases_that_only_their_suites_tell_apart(
    tmp_path, capsys, classname, attention_before
):
    failed = case(FAILURE, classname=classname)
    passed = {} if attention_before is None else {"attention": case(classname=classname)}
    before = junit(tmp_path / "a", conv=failed, **passed)
    after = junit(tmp_path / "b", conv=failed, attention=failed)
    found = json.loads(command(capsys, "compare", "--json", before, after)[1])
    assert (found["exit_code"], len(found["still_failing"])) == (1, 1)
    assert [each["nodeid"] for each in found["new_failures"]] == [
        f"{classname or 'attention'}::forward"
    ]
    assert command(capsys, "compare", before, before)[0] == 0


def test_a_junit_case_may_move_to_another_shards_suite(tmp_path, capsys):
    files = junit(tmp_path / "a", one=case(FAILURE)), junit(tmp_path / "b", two=case(FAILURE))
    assert command(capsys, "compare", *files)[0] == 0


def test_ids_that_junit_would_confuse_are_told_apart():
    assert changes([entry("a/b.py::t", "failed")], [entry("a.py::b::t", "failed")]) == {
        "new_failures": ["t"],
        "gone": ["t"],
    }


def timed_run(seed, tests, hosts, noise, doubled=()):
    """The same suite each time, dealt out anew to hosts of these speeds."""
    lengths, chance = random.Random(0), random.Random(seed)
    entries = []
    for number in range(tests):
        host, seconds = chance.randrange(len(hosts)), lengths.lognormvariate(-1, 1.5)
        seconds = 3.0 if number == 7 else seconds
        seconds *= hosts[host] * chance.lognormvariate(0, noise) * (2 if number in doubled else 1)
        seconds += chance.expovariate(200)
        name = f"test_{number}.py::t{number}"
        entries.append(entry(name, seconds=round(seconds, 3), machine=f"m{host}"))
    return entries


@pytest.mark.parametrize("tests", [30, 400])
@pytest.mark.parametrize(
    ("old_hosts", "new_hosts"), [([1], [1]), ([1], [2.5]), ([1.4], [1]), ([1, 1.3], [1, 2.2])]
)
def test_only_the_doubled_test_is_slower(tests, old_hosts, new_hosts):
    found = []
    for seed in range(0, 20, 2):
        before = timed_run(seed, tests, old_hosts, 0.05)
        assert changes(before, timed_run(seed + 1, tests, new_hosts, 0.05)) == {}
        slower = timed_run(seed + 1, tests, new_hosts, 0.05, doubled={7})
        found += changes(before, slower).get("slower", [])
    assert set(found) == {"t7"}
    # Few tests on unlike hosts do not always tell the hosts' speeds.
    assert len(found) >= (8 if tests < 100 and len(new_hosts) > 1 else 10)


def test_a_noisy_host_raises_the_bar_and_says_so():
    for seed in range(0, 10, 2):
        before, after = (timed_run(each, 400, [1], 0.3) for each in (seed, seed + 1))
        found = Comparison(report(*before), True).changes(report(*after))
        assert not found["slower"]
        assert "vary so much" in found["notes"][0]


def test_waiting_tests_are_judged_apart_from_those_that_compute():
    def run(seed, wait):
        busy = timed_run(seed, 40, [1], 0.3)
        for each in busy:
            each["cpu_s"] = each["call_s"] = each["duration_s"]
        return busy + [entry(f"w{n}", seconds=s, call_s=s) for n, s in enumerate([1, 2, wait])]

    assert changes(run(1, 0.5), run(2, 1.0)) == {"slower": ["w2"]}


def test_small_suites():
    def run(*times):
        return [entry(f"t{n}", seconds=each) for n, each in enumerate(times)]

    assert changes(run(0.3), run(0.6)) == {"slower": ["t0"]}
    assert changes(run(1, 0.1), run(1, 0.3)) == {}
    assert changes(run(1, 1, 1, 0.2), run(1, 1, 1, 0.4)) == {"slower": ["t3"]}
    assert changes(run(1, 1, 1, 1, 1), run(1, 2, 1, 2, 1)) == {"slower": ["t1", "t3"]}
    assert changes(run(1, 0.5), run(2, 1)) == {}
    assert changes(run(1, 1, 1), run(0.5, 0.5, 1)) == {}
    assert changes(run(0.001, 0.001), run(0.3, 5)) == {"slower": ["t1"]}


def test_a_function_with_most_of_the_cases_does_not_pass_for_the_host():
    def run(seconds):
        cases = [entry(f"big[{n}]", seconds=seconds) for n in range(50)]
        return [entry(f"t{n}", seconds=1) for n in range(4)] + cases

    assert len(changes(run(1), run(2))["slower"]) == 50


def test_splitting_a_file_moves_its_warm_up_and_fixtures():
    before = [entry("first", seconds=5), *(entry(f"t{n}", seconds=1, call_s=1) for n in range(5))]
    assert changes(before, [*before[:5], entry("t4", seconds=5, machine="m1")]) == {}
    assert changes(before, [*before[:5], entry("t4", seconds=9, call_s=1)]) == {}
    assert changes(before, [*before[:5], entry("t4", seconds=5)]) == {"slower": ["t4"]}


def test_time_and_memory_on_the_same_gpu_only():
    before = [entry("t", seconds=1, peak_memory_mb=1000), entry("u", peak_memory_mb=10)]

    def after(gpu):
        return [
            entry("t", seconds=2, peak_memory_mb=1500, gpu=gpu),
            entry("u", peak_memory_mb=40, gpu=gpu),
        ]

    assert changes(before, after("NVIDIA GeForce RTX_3090")) == {"slower": ["t"], "hungrier": ["t"]}
    assert changes(before, after("RTX 4090")) == changes(before, after(None)) == {}


KNOWN = entry("known", "failed")


@pytest.mark.parametrize(
    ("after", "code"),
    [
        (report(KNOWN), 0),
        (report(KNOWN, entry("new", "failed"), not_run("t"), problems=["no offers"]), 1),
        (report(KNOWN, entry("tests/test_b.py", "error")), 1),
        (report(KNOWN, failed_otherwise=True), 1),
        (report(entry("known"), exit_code=1), 1),
        (report(KNOWN, not_run("t")), 3),
        (report(KNOWN, stopped_early=True), 3),
        (report(KNOWN, exit_code=2), 3),
        (report(), 3),
    ],
)
def test_the_exit_code_of_compare(tmp_path, capsys, after, code):
    before = report(KNOWN, entry("tests/test_b.py", "error"))
    files = save(tmp_path / "a.json", before), save(tmp_path / "b.json", after)
    assert command(capsys, "compare", *files)[0] == code
    assert json.loads(command(capsys, "compare", "--json", *files)[1])["exit_code"] == code


def test_compare_prints_lists_as_plain_text(tmp_path, capsys):
    nasty = entry("t[[bold]\x1b[2J\n::error::x]", "failed")
    before = save(tmp_path / "a.json", report(*(entry(f"old{n}") for n in range(60))))
    after = save(tmp_path / "b.json", report(nasty))
    _, output = command(capsys, "compare", before, after)
    assert "New failures (1)" in output
    assert r"t[[bold]\x1b[2J : :error::x]" in output
    assert "Gone (60)" in output
    assert "and 10 more" in output
    assert "No test is in both runs" in output
    assert "old59" in command(capsys, "compare", "--all", before, after)[1]
