from hypothesis import given
from hypothesis import strategies as st

from pytest_remotegpu.core.fleet.labels import Label, parse_label
from pytest_remotegpu.core.fleet.offers import Demand, shortlist
from pytest_remotegpu.core.model import Offer
from pytest_remotegpu.core.shards.plan import MOST_PINS, PlannedFile, make_plan, pin_files
from pytest_remotegpu.protocol.ids import shard_of


def division(weights, shards):
    pins = pin_files(weights, shards)
    return [{f for f in weights if shard_of(f, shards, pins) == shard} for shard in range(shards)]


def test_shards_balance_on_durations_else_on_size():
    files = {"a": PlannedFile(900), "b": PlannedFile(100), "c": PlannedFile(100)}
    assert division(make_plan(files, {}, 2, 60, 8).weights, 2) == [{"a"}, {"b", "c"}]
    durations = {"a::t": 1, "b::t": 50, "c::t": 2, "gone::t": 1000}
    assert division(make_plan(files, durations, 2, 60, 8).weights, 2) == [{"b"}, {"a", "c"}]


@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=500), st.integers(1, 8))
def test_no_shard_is_empty_or_far_ahead(seconds, shards):
    weights = {f"test_{index}.py": each for index, each in enumerate(seconds)}
    shards = min(shards, len(weights))
    loads = [sum(map(weights.get, files)) for files in division(weights, shards)]
    assert len(pin_files(weights, shards)) <= MOST_PINS
    assert min(loads) > 0
    assert len(weights) > MOST_PINS or max(loads) - min(loads) <= max(seconds) + 1e-6


def test_auto_gives_each_machine_at_least_its_boot_time_of_work():
    files = {"a": PlannedFile(1)}
    shards = [make_plan(files, {"a::t": s}, None, 100, 64).shards for s in (10, 350, 10**6)]
    assert shards == [1, 3, 32]


def test_the_shortlist_keeps_to_one_model_and_to_distinct_hosts():
    offers = [
        Offer(str(n), host, gpu) for n, (host, gpu) in enumerate(["aX", "bY", "bY", "cY", "dZ"])
    ]
    assert [offer.id for offer in shortlist(offers, Demand(2), None)] == ["1", "3", "0", "4"]
    assert shortlist(offers, Demand(1), None)[0].id == "0"
    assert shortlist(offers, Demand(1), "Z")[0].id == "4"


def test_labels_of_version_1():
    label = Label("0123456789ab", 3, 1800000000, "nightly run")
    assert str(label) == "remotegpu-v1-0123456789ab-m3-1800000000 nightly run"
    assert parse_label(f" {label} ") == label
    assert not any(map(parse_label, ["", "remotegpu", "remotegpu-v1-mine", f"my {label}"]))


def test_auto_explains_itself_and_starts_small_when_unsure():
    files = {f"f{number}": PlannedFile(6000) for number in range(34)}
    durations = {f"{name}::t": 3600 / 34 for name in files}
    plan = make_plan(files, durations, None, 180, 64)
    assert (plan.shards, plan.grows_to) == (16, 32)
    assert plan.reason == "1h00m of recorded tests, against 3m00s to start each"
    assert make_plan(files, durations, None, 180, 64, workers=4).shards == 5
    assert make_plan(files, durations, None, 180, 64, narrowed=True).shards == 4
    assert make_plan(files, {}, None, 180, 64).shards == 12
    assert make_plan(files, {}, None, 180, 64).reason == "a start for 34 files of unknown length"
    assert make_plan(dict.fromkeys(files, PlannedFile(100)), {}, None, 180, 64).shards == 4
    assert make_plan({"large": PlannedFile(90_000)}, {}, None, 180, 64).shards == 9
    assert make_plan(files, durations, None, 180, 3).grows_to == 3
    assert make_plan(files, durations, 2, 180, 64).grows_to == 0
