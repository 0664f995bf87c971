"""Which tests run only with `--thorough`, so that CI stays well within a quarter of an hour.

Each end-to-end case starts whole machines. By default a function runs on one link, and with a third
of a long list of cases. Tests of other kinds, which are cheap, all run.
"""

from collections import defaultdict

AT_SCALE = (
    *("fifty_thousand", "hundred_thousand", "two_thousand", "thirty_two"),
    *("many_failures_through", "another_python_is_found", "never_silent_for_long"),
)
# The logs link has its own scheduling for these.
ON_BOTH_LINKS = (
    *("a_whole_run", "budget_runs_out", "crowded_out", "a_marker_gets", "reruns_get"),
    *("disappear", "collection_error_in_one", "coverage_equals"),
)


def only_when_thorough(items):
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") or any(words in item.name for words in AT_SCALE):
            yield item
        elif item.path.parent.name == "e2e" and hasattr(item, "callspec"):
            cases[item.path, item.originalname].append(item)
    for (_, name), every in cases.items():
        kept = every
        if not any(words in name for words in ON_BOTH_LINKS):
            kept = [item for item in every if "logs" not in item.callspec.id.split("-")] or every
        kept = kept[::3] if len(kept) > 2 else kept
        yield from (item for item in every if item not in kept)
