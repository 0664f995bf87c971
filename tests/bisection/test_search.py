"""The search, over made-up histories and results."""

import random

import pytest

from pytest_remotegpu.bisection.history import History
from pytest_remotegpu.bisection.search import Search
from pytest_remotegpu.bisection.steps import CannotGoOn, Purse, Step

WORDS = {".": "passed", "F": "failed", "s": "skipped"}


def step_of(letters, host="a"):
    """A letter for each of the tests t0, t1...; `-` if it is absent, `?` if the install fails."""
    if "?" in letters:
        return Step(trouble="`install` failed")
    tests = {
        f"t{n}": {"nodeid": f"t{n}", "outcome": WORDS[letter]}
        for n, letter in enumerate(letters)
        if letter != "-"
    }
    return Step(tests, host=host)


def search(history, result_of, most_steps=99, only=None):
    tested = []

    def tester(commit, why):
        if len(tested) == most_steps:
            raise CannotGoOn("no money")
        tested.append(commit)
        return result_of(int(commit), len(tested))

    return Search(history, tester, lambda commit: {"id": commit}).run(only), tested


def line(length):
    return History("0", {str(n): [str(n - 1)] for n in range(1, length)})


def along(*rows, **options):
    """Each row has one test's letter at each commit."""
    columns = list(zip(*rows, strict=True))
    return search(line(len(columns)), lambda n, _: step_of(columns[n]), **options)


def ids(finding):
    return [int(commit["id"]) for commit in finding["commits"]]


@pytest.mark.parametrize("culprit", range(1, 31))
def test_thirty_commits_take_seven_steps(culprit):
    (found,), tested = along("." * culprit + "F" * (31 - culprit))
    assert (ids(found), found["problem"], found["before"]) == ([culprit], "", "passed")
    assert tested[:2] == ["30", "0"]
    assert len(tested) <= 7


@pytest.mark.parametrize(
    ("row", "commits", "problem"),
    [
        ("..???..FF", [7], ""),
        ("..F????FF", [2], ""),
        ("...??FFFF", [3, 4, 5], "cannot be tested"),
        ("..FssssFF", [2], ""),
        ("...--FFFF", [3, 4, 5], "cannot be tested"),
        ("----..FFF", [6], ""),
        ("----FFFFF", [4], ""),
        (".........", [], "nothing fails at 8"),
        ("F...FFFFF", [], "the good end, too"),
        ("?..F", [1, 2, 3], "the good end, 0, cannot be tested: `install` failed"),
        ("..F?", [1, 2, 3], "the bad end, 3, cannot be tested"),
    ],
)
def test_findings(row, commits, problem):
    (found,), _ = along(row)
    assert ids(found) == commits
    assert problem in found["problem"]
    assert bool(found["problem"]) == bool(problem)


def test_each_break_has_its_own_commit():
    rows = ("...FFFFFF", "......FFF", "...FFFFFF", "FFFFFFFFF", ".F.......")
    findings, tested = along(*rows)
    by_tests = {tuple(test["nodeid"] for test in each["tests"]): ids(each) for each in findings}
    assert by_tests == {("t0", "t2"): [3], ("t1",): [6], ("t3",): []}
    assert len(tested) == len(set(tested))
    findings, _ = along(*rows, only=["t1", "t4"])
    assert [(each["tests"], ids(each)) for each in findings] == [
        ([{"nodeid": "t4"}], []),
        ([{"nodeid": "t1"}], [6]),
    ]


@pytest.mark.parametrize("most_steps", range(6))
def test_a_stop_leaves_a_range_that_holds_the_culprit(most_steps):
    (found,), _ = along("." * 7 + "F" * 10, most_steps=most_steps)
    assert found["problem"] == "no money"
    assert 7 in ids(found)
    assert found["suspects"] == 16 >> max(0, most_steps - 2)


def test_a_fault_of_the_first_host_is_not_blamed_on_a_commit():
    def result_of(commit, number):
        return step_of("F" if number == 1 else ".", "a" if number < 3 else "b")

    (found,), _ = search(line(9), result_of)
    assert "8 gave different results on two hosts" in found["problem"]


def test_a_long_stretch_that_cannot_be_installed_is_not_walked():
    (found,), tested = along("." * 300 + "?" * 400 + "." * 200 + "F" * 100)
    assert ids(found) == [900]
    assert len(tested) < 16


@pytest.mark.parametrize("seed", range(200))
def test_with_merges_and_skips_no_other_commit_is_blamed(seed):
    rng, size = random.Random(seed), 40
    parents = {n: rng.sample(range(n), min(n, rng.choice([1, 1, 2]))) for n in range(1, size)}
    parents[size] = [n for n in parents if all(n not in each for each in parents.values())]
    culprit = rng.randint(1, size)
    broken = {culprit}
    for commit, own in parents.items():
        broken |= {commit} if broken.intersection(own) else set()
    skipped = set(rng.sample(range(1, size), rng.choice([0, 8])))
    history = History("0", {str(n): list(map(str, own)) for n, own in parents.items()})

    def result_of(commit, _):
        return step_of("?" if commit in skipped else "F" if commit in broken else ".")

    (found,), _ = search(history, result_of)
    assert culprit in ids(found) or found["suspects"] > 20
    assert ids(found) == [culprit] or (skipped and found["problem"])


def test_the_wait_between_steps_is_paid_for():
    def report(instance, fate):
        machine = {"instance": instance, "started_s": 2, "price_per_hour": 3.6, "fate": fate}
        machine["phases"] = {"testing": 10, "ending": 3}
        return {"cost_usd": 0.01, "duration_s": 15, "machines": [machine]}

    purse = Purse(1.0)
    purse.add(report("a", "kept"), ended_at=15)
    assert purse.spent(20) == pytest.approx(0.018)
    assert purse.left == pytest.approx(1 - 0.01 - 0.185)
    purse.add(report("a", "kept"), ended_at=35)
    assert purse.spent(32) == pytest.approx(0.030)
    # This step has not taken the kept machine, which bills until its time is up.
    purse.add(report("b", "finished"), ended_at=500)
    assert purse.spent(500) == pytest.approx(0.040 + 0.185)
