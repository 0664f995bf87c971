"""`remotegpu endpoint`, and what a run makes of an endpoint. No worker starts here."""

import json

import pytest

from pytest_remotegpu.cli import main
from pytest_remotegpu.errors import NoOffers, UsageError
from pytest_remotegpu.providers import Workload
from tests.providers.vast_serverless.conftest import launch, provider_with
from tests.simulators.vast import replies
from tests.simulators.vast.replies import Reply

pytestmark = pytest.mark.machines


@pytest.fixture
def command(capsys):
    def run(*words):
        try:
            code = main(words)
        except SystemExit as exit:
            code = exit.code
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def loading(account, command):
    """An endpoint with one worker, which bills and never starts."""
    account.inject("slow_pull", variant="never", times=None)
    assert command("endpoint", "create")[0] == 0
    launch(provider_with())
    (worker,) = account.workers()
    return worker


def test_workergroups_under_the_name_that_the_command_line_uses(account, command):
    account.groups_path = "autojobs"
    assert (command("endpoint", "create")[0], len(account.groups)) == (0, 1)
    assert (command("endpoint", "delete")[0], account.groups) == (0, [])


def test_create_scales_to_zero_and_caps_the_price(account, command):
    code, text = command(
        *("endpoint", "create", "ci", "--type=RTX 3090,4090", "--vram=24", "--max-price=0.3"),
        *("--filter=geolocation in [US,CA] dph_total<=9", "--max-workers=3", "--idle=1m"),
    )
    assert code == 0
    assert "up to 3 workers (RTX 3090 or 4090), each at most $0.300/h" in text
    assert "at least 1m00s, at up to $0.900/h in all" in text
    (endpoint,), (template,), (group,) = account.endpoints, account.templates, account.groups
    assert endpoint["endpoint_name"] == "ci"
    floors = [endpoint[name] for name in ("min_load", "min_cold_load", "cold_workers", "cold_mult")]
    assert floors == [0, 0, 0, 0]
    assert (endpoint["inactivity_timeout"], endpoint["max_workers"]) == (60, 3)
    search = group["search_query"]
    assert search["dph_total"] == {"lte": "0.3"}
    assert search["gpu_ram"] == {"gte": 24000}
    assert search["cuda_max_good"] == {"gte": "12.9"}
    assert search["geolocation"] == {"in": ["US", "CA"]}
    assert {"RTX 3090", "RTX 4090"} <= set(search["gpu_name"]["in"])
    assert template["private"]
    for secret in (account.api_key, endpoint["api_key"], template["desc"]):
        assert secret not in template["onstart"] + template["env"] + text


def test_without_a_price_the_cap_follows_the_market(account, command):
    assert command("endpoint", "create", "--type=A100", "--max-workers=2")[0] == 0
    # A quarter above the second cheapest with a new enough driver, which is $1.10/h and its disk.
    assert account.groups[0]["search_query"]["dph_total"] == {"lte": "1.39"}


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["a b"], 4, "cannot name an endpoint"),
        (["--idle=-1"], 4, "a time above zero"),
        (["--max-workers=0"], 4, "from 1 to 64"),
        (["--filter=colour=red"], 4, "no field colour"),
        (["--disk=4"], 4, "no disk under 8 GB"),
        (["--type=H900"], 3, "no offer meets type=H900"),
        (["--dry-run"], 0, "Would create endpoint tests"),
    ],
)
def test_create_makes_nothing(account, command, words, code, said):
    result = command("endpoint", "create", *words)
    assert (result[0], said in result[1]) == (code, True), result
    assert not account.endpoints + account.templates


@pytest.mark.parametrize("effect", ["lost", replies.error(400, "invalid_args", "no")])
@pytest.mark.parametrize("call", ["add_template", "add_group"])
def test_a_failed_create_is_taken_back(account, command, call, effect):
    account.disturb("service", call, effect)
    assert command("endpoint", "create")[0] == 3
    assert not account.endpoints + account.templates + account.groups


def test_an_unclear_create_is_not_repeated(account, command):
    account.disturb("service", "add_endpoint", "lost")
    code, text = command("endpoint", "create")
    assert (code, len(account.endpoints), account.groups) == (3, 1, [])
    assert "bills nothing" in text


def test_an_endpoint_is_made_once(account, command):
    command("endpoint", "create")
    code, text = command("endpoint", "create")
    assert (code, len(account.endpoints)) == (4, 1)
    assert "exists already" in text


def test_a_foreign_endpoint_is_left_alone(account, command):
    foreign = account.add_foreign_endpoint("tests")
    # Somebody else's public template, with the very name that ours would have.
    name = f"remotegpu-endpoint-{foreign['id']}"
    account.templates.append({"id": 99, "name": name, "creator_id": 2})
    for words in (["endpoint", "create"], ["endpoint", "delete", "--force"], ["reap", "--all"]):
        code, text = command(*words)
        assert (code, "this tool did not make" in text) == (4, True)
    assert command("endpoint", "list", "--json") == (0, "[]\n")
    assert {request.method for request in account.requests} == {"GET"}


def test_a_foreign_workergroup_stops_the_delete(account, command):
    command("endpoint", "create")
    account.groups.append({"id": 99, "endpoint_id": account.endpoints[0]["id"], "template_id": 98})
    code, text = command("endpoint", "delete")
    assert (code, len(account.endpoints)) == (4, 1)
    assert "workergroup that this tool did not make" in text


def test_list_and_delete(account, command, loading):
    others = account.add_foreign(2)
    foreign = account.add_foreign_endpoint("production")
    (row,) = json.loads(command("endpoint", "list", "--json")[1])
    assert (row["name"], row["running"], row["stopped"]) == ("tests", 1, 0)
    assert row["price_per_hour"] == pytest.approx(loading.ledger.per_hour, abs=1e-6)
    loading.stop()
    (row,) = json.loads(command("endpoint", "list", "--json")[1])
    assert (row["running"], row["stopped"], row["price_per_hour"]) == (0, 1, 0)

    assert command("endpoint", "delete") == (0, "Deleted endpoint tests, with 1 worker.\n")
    assert (account.endpoints, account.templates, account.rentals()) == ([foreign], [], others)
    code, text = command("endpoint", "delete")
    assert (code, "has no endpoint tests" in text) == (0, True)


@pytest.mark.parametrize("line", ["filter = 'colour=red'", "image = 'a b'", "vram = "])
def test_no_setting_stands_in_the_way_of_a_delete(account, command, tmp_path, line):
    command("endpoint", "create")
    (tmp_path / "pyproject.toml").write_text(f"[tool.remotegpu]\n{line}\n")
    assert command("endpoint", "list")[0] == 0
    assert (command("endpoint", "delete", "tests")[0], account.endpoints) == (0, [])


def test_failed_workers_are_destroyed_and_reported(account, command, loading):
    account.disturb("service", "destroy_worker", True)
    code, text = command("endpoint", "delete")
    assert (code, loading.destroyed_by) == (0, "account")
    assert f"destroyed now: {loading.id}" in text


def test_a_worker_that_stays_is_named(account, command, loading):
    account.disturb("service", "destroy_worker", True)
    account.inject("bad_key", variant="out_of_scope", on="destroy", times=None)
    code, text = command("endpoint", "delete")
    assert (code, account.workers()) == (3, [loading])
    assert f"maybe still billing: {loading.id}" in text


def test_a_delete_whose_answer_is_lost(account, command, loading):
    account.disturb("service", "delete_endpoint", "lost")
    account.disturb("service", "destroy_worker", True)
    assert command("endpoint", "delete")[0] == 0
    assert not account.workers() + account.templates


def test_an_endpoint_of_another_version_can_only_be_deleted(account, command):
    command("endpoint", "create")
    template = account.templates[0]
    template["onstart"] = template["onstart"].replace('"version": 1', '"version": 2')
    with pytest.raises(UsageError, match="another version"):
        provider_with().check_access()
    assert command("endpoint", "delete")[0] == 0
    assert not account.endpoints


@pytest.mark.parametrize(
    "fault",
    [Reply({"detail": "API requests too frequent endpoint threshold=3.0"}, 429), Reply("", 503)],
)
@pytest.mark.parametrize("call", ["endpoints", "route"])
def test_backs_off(account, command, loading, call, fault):
    struck = account.disturb("service", call, fault)
    assert "1 workers, none is ready" in launch(provider_with()).detail
    assert struck.fired == 1


def test_a_failed_listing_is_not_an_empty_one(account, command):
    command("endpoint", "create")
    account.disturb("service", "endpoints", replies.error(400, "invalid_args", "oops"))
    code, text = command("endpoint", "delete")
    assert (code, "oops" in text) == (3, True)


def test_offers_are_the_worst_case(account, command):
    command("endpoint", "create", "--type=RTX 4090", "--vram=24", "--max-price=0.36", "--idle=100")
    offers = provider_with(type="4090,A100", vram="16").offers()
    assert len({offer.host for offer in offers}) == 4
    first = offers[0]
    assert (first.gpu, first.price_per_hour, first.vram_gb) == ("RTX 4090", 0.36, 24)
    # 8.1 GB of downloads, and the idle time after the session.
    assert first.transfer_usd == pytest.approx(8.1 * 0.004 + 0.01)


def test_what_the_endpoint_cannot_promise_is_refused(account, command):
    command("endpoint", "create", "--type=RTX 3090,RTX 4090", "--max-price=0.3")
    provider = provider_with()
    provider.check_access()
    asked = {"type": "4090", "vram": "40", "count": "2", "ram": "8", "max_price": "0.1"}
    for name, value in {**asked, "image": "mine:1", "filter": "datacenter=true"}.items():
        with pytest.raises(NoOffers, match=f"not sure to meet {name.replace('_', '-')}.{value}"):
            provider.offers_for(provider_with(**{name: value}).settings, Workload())
    with pytest.raises(NoOffers, match=r"cuda=13 \(it has 12.9\)"):
        provider.offers_for(provider.settings, Workload(cuda=13.0))


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("VAST_API_KEY", "", "Set VAST_API_KEY"),
        ("VAST_API_KEY", "not-the-key", "refused the key"),
        ("REMOTE_GPU_ENDPOINT", "", "remotegpu endpoint create NAME"),
        ("REMOTE_GPU_ENDPOINT", "test", "Did you mean tests?"),
        ("VAST_SERVERLESS_URL", "run", "VAST_SERVERLESS_URL must be"),
    ],
)
def test_what_is_missing_is_named(account, command, monkeypatch, variable, value, said):
    command("endpoint", "create")
    assert command("doctor")[0] == 0
    monkeypatch.setenv(variable, value)
    for name in ("offers", "doctor"):
        code, text = command(name)
        assert (code, said in text) == (4, True), text


def test_debug_shows_no_credential(account, command):
    _, text = command("endpoint", "create", "--debug")
    text += command("ps", "--debug")[1]
    assert "GET /api/v0/template/" in text
    for secret in (account.api_key, account.endpoints[0]["api_key"], account.templates[0]["desc"]):
        assert secret[-32:] not in text
