"""Reconciling collections, and the one final result of each test."""

import pytest

from pytest_remotegpu.protocol.ids import digest
from pytest_remotegpu.protocol.items import DEPENDENCY, Item
from pytest_remotegpu.scheduling.suite import Attempt, Suite, Unexpected

PASS, FAIL, SKIP = Attempt(), Attempt(failures=1), Attempt(skipped=True)
CROWDED = Attempt(failures=1, crowded=True)


def make_suite(reruns=0):
    results = []
    suite = Suite(reruns, lambda test, attempt, earlier: results.append((attempt, len(earlier))))
    suite.expect([None])
    return suite, results


def collect(suite, ids, latest=None, ties=()):
    items = [Item(nodeid, ties=ties) for nodeid in ids]
    return suite.take_in(None, digest(ids), items, {} if latest is None else latest)[0]


def names(tests):
    return [test.item.nodeid for test in tests]


def test_equal_ids_match_by_occurrence_in_any_order():
    suite, _ = make_suite()
    first = collect(suite, ["f::a", "f::b", "f::a"])
    second = collect(suite, ["f::b", "f::a", "f::a"])
    assert second.tests == [first.tests[1], first.tests[0], first.tests[2]]
    assert (second.added, second.missing, second.renamed, suite.size) == ([], [], [], 3)


def test_only_the_cases_whose_ids_change_are_tied():
    suite, _ = make_suite()
    first = collect(suite, ["f::a[1]", "f::a[0x1]", "f::a[0x2]", "f::b"])
    second = collect(suite, ["f::a[1]", "f::a[0x7]", "f::a[0x8]", "f::b"])
    suite.arrange()
    assert second.tests == first.tests
    assert [len(test.group) for test in first.tests] == [0, 2, 2, 0]


def test_a_test_that_any_collection_has_is_in_the_suite_at_its_place():
    suite, _ = make_suite()
    collect(suite, ["a::t[0]", "a::t[1]", "c::t"])
    second = collect(suite, ["a::t[0]", "b::t", "b::u", "c::t"])
    suite.arrange()
    assert (names(second.added), names(second.missing)) == (["b::t", "b::u"], ["a::t[1]"])
    assert names(suite.tests) == ["a::t[0]", "b::t", "b::u", "a::t[1]", "c::t"]


def test_a_function_may_change_its_name_only_on_one_machine():
    suite, _ = make_suite()
    machine = {}
    first = collect(suite, ["f::test_17"], machine)
    assert collect(suite, ["f::test_42"], machine).tests == first.tests
    assert names(collect(suite, ["f::test_sm90"]).added) == ["f::test_sm90"]


def test_an_unknown_digest_needs_its_tests():
    suite, _ = make_suite()
    first = collect(suite, ["f::a"])
    assert suite.take_in(None, first.digest, None, {}) == (first, False)
    with pytest.raises(Unexpected):
        suite.take_in(None, "other", None, {})


@pytest.mark.parametrize(
    ("reruns", "attempts", "final", "earlier"),
    [
        (0, [FAIL, PASS], FAIL, 0),
        (0, [PASS, FAIL], PASS, 0),
        (2, [FAIL, FAIL, PASS], PASS, 2),
        (1, [FAIL, FAIL], FAIL, 1),
        (1, [FAIL, SKIP], FAIL, 0),
        (0, [CROWDED, PASS], PASS, 1),
        (0, [CROWDED, SKIP], SKIP, 1),
        (0, [CROWDED, CROWDED], CROWDED, 1),
        (1, [FAIL._replace(shared_teardown=True), PASS], FAIL._replace(shared_teardown=True), 0),
    ],
)
def test_the_final_result(reruns, attempts, final, earlier):
    suite, results = make_suite(reruns)
    (test,) = collect(suite, ["f::a"]).tests
    for attempt in attempts:
        suite.finish(test, attempt)
    assert results == [(final, earlier)]


def test_a_test_that_others_depend_on_is_not_run_again():
    suite, _ = make_suite(reruns=1)
    first, last = collect(suite, ["f::a", "f::b"], ties=(DEPENDENCY + "f",)).tests
    assert (suite.finish(first, FAIL), suite.finish(last, FAIL)) == (True, False)
