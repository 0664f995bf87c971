"""Providers that are written against the first release's contract."""

import importlib
import re

import pytest

from pytest_remotegpu.errors import ProviderError, UsageError
from pytest_remotegpu.providers import (
    ContainerProvider,
    Instance,
    OwnedProvider,
    Provider,
    Route,
    Status,
    Tenancy,
)
from pytest_remotegpu.providers.ssh import SshProvider
from tests.providers.support import settings_with
from tests.test_docs import TOP

INSTANCE = Instance("1", "label", Status.RUNNING, "gpu1")
# Every public name of the modules that the first release's manual and example named. Of the last
# three, only what a provider could use.
IMPORTS = {
    "hookspecs": "hookspec hookimpl pytest_remotegpu_providers",
    "errors": "USAGE INCOMPLETE RemoteGpuError UsageProblem ProviderError KeyRefused NoOffers "
    "OfferTaken SoldOut MachineGone RentingRefused Misbehaviour",
    "providers": "Launch Provider Route Tunnel Workload load_provider",
    "providers.base": "KEY_VARIABLES MACHINE_HOME Transport patiently Workload Launch Route Tunnel "
    "Provider OwnedProvider",
    "providers.container": "ContainerProvider PORT",
    "providers.http": "USER_AGENT Query checked_key key_from real_keys base_url Limiter Answer "
    "bearer Http PlainTransport download",
    "providers.api": "Row MOST_PAGES has_id seconds_of destroy_each ApiProvider",
    "providers.gpus": "DEFAULT_CAPABILITY facts_of capability_range Flavor offers_from",
    "testing": "Backend ProviderContract",
    "settings": "Settings read_text read_toml suggestion load_settings",
    "providers.vast": "VastProvider",
    "core.model": "Instance Offer Status",
    "agent.boot.watchdog": "Watchdog",
}
# The public members of its `Provider`, less those in `TRAITS`.
MEMBERS = """
    name unsupported rents in_place reuses_machines needs_sweeping log_interval account secrets
    masked cautions image now refuse_unsupported prepare check_access offers offers_for launch
    instances destroy routes tunnel read_log transfer_costs settings debug renting_stopped
"""
# Its members that are traits now: the default, and another value.
TRAITS = {
    "links": (("ssh",), ("logs",)),
    "reconnects": (True, False),
    "worker_per_gpu": (False, True),
    "keeps": (False, True),
    "takes_image_login": (False, True),
    "mirrors_journal": (False, True),
    "typical_boot": (180.0, 5.0),
    "image_torch": (None, "2.5.0"),
    "variables_room": (0, 9),
    "loader_room": (0, 9),
    "priced": (True, False),
    "most_machines": (64, 3),
    "usual_machines": (None, 2),
    "when_released": ("all destroyed", "all returned"),
    "login_patience": (180.0, 7.0),
}


def written(base=Provider, settings=None, **members):
    required = dict.fromkeys(("offers", "launch", "instances", "destroy"))
    kind = type("Old", (base,), {"name": "old", **required, **members})
    return kind(settings or settings_with())


@pytest.mark.parametrize("module", IMPORTS)
def test_import_paths(module):
    found = importlib.import_module(f"pytest_remotegpu.{module}")
    assert [name for name in IMPORTS[module].split() if not hasattr(found, name)] == []


def test_no_member_is_gone_and_the_manual_names_each_new_one():
    """An old provider may have a member of its own with such a name."""
    old = {*MEMBERS.split(), *TRAITS}
    present = {name for name in dir(written()) if not name.startswith("_")}
    manual = (TOP / "docs/upgrading.md").read_text()
    named = re.search(r"(?s)a member of its own named(.*?); rename", manual)[1]
    assert present == old | set(re.findall("`(.*?)`", named))


def test_the_variables_that_no_machine_gets_are_still_listed():
    from pytest_remotegpu.providers.base import KEY_VARIABLES

    assert {"VAST_API_KEY", "RUNPOD_API_KEY", "NGC_API_KEY"} <= set(KEY_VARIABLES)
    assert "HF_TOKEN" not in KEY_VARIABLES


@pytest.mark.parametrize("name", TRAITS)
def test_a_trait_can_be_read_and_overridden_in_any_way(name):
    default, other = TRAITS[name]
    assigned = written()
    assert getattr(assigned, name) == default
    setattr(assigned, name, other)
    for provider in (
        written(**{name: other}),
        written(**{name: property(lambda _: other)}),
        assigned,
    ):
        assert getattr(provider.traits, name) == getattr(provider, name) == other


@pytest.mark.parametrize(
    ("base", "members", "tenancy"),
    [
        (Provider, {"rents": True}, Tenancy.RENTED),
        (ContainerProvider, {"reuses_machines": True}, Tenancy.REUSED),
        (Provider, {"rents": False, "needs_sweeping": True}, Tenancy.SCHEDULED),
        (Provider, {"rents": False}, Tenancy.OWNED),
        (OwnedProvider, {"keeps": False}, Tenancy.OWNED),
        (OwnedProvider, {"in_place": True}, Tenancy.LOCAL),
    ],
)
def test_the_flags_give_the_tenancy(base, members, tenancy):
    assert written(base, **members).traits.tenancy is tenancy


def test_a_property_is_asked_only_when_needed_and_may_extend_the_default():
    class Old(ContainerProvider):
        offers = launch = instances = destroy = None
        links = (*ContainerProvider.links, "logs")

        @property
        def most_machines(self):
            return super().most_machines // self.divisor

        def log_interval(self, machines):
            return super().log_interval(machines) + machines

    provider = Old(settings_with(poll="3"))
    provider.divisor = 2
    traits = provider.traits
    assert (traits.links, traits.most_auto_shards) == (("http", "logs"), 32)
    assert traits.log_interval(4, 3.0) == 7


def test_overridden_traits_decide_what_is_refused():
    settings = settings_with(keep="1m")
    written(settings=settings, keeps=True).refuse_unsupported()
    with pytest.raises(UsageError, match="cannot honour --remote-gpu-keep"):
        written(settings=settings).refuse_unsupported()


def test_a_provider_that_names_its_own_torch_has_no_table_of_images():
    assert written(ContainerProvider, keeps=True).traits.images
    assert written(ContainerProvider, image_torch="2.5.0").traits.images is None


def test_connect_goes_to_routes_or_tunnel():
    both = {"routes": lambda _, i, source, key: [(i, source, key)], "tunnel": lambda _, i: i.id}
    assert written(**both).connect(INSTANCE, "pass", "key") == [(INSTANCE, "pass", "key")]
    assert written(ContainerProvider, **both).connect(INSTANCE, "pass", "key") == ["1"]
    with pytest.raises(ProviderError, match="old has no live link"):
        written(tunnel=None).connect(INSTANCE, "pass", None)


def test_a_built_in_providers_routes_can_be_extended():
    class Jumping(SshProvider):
        def routes(self, instance, source, key):
            (route,) = super().routes(instance, source, key)
            return [Route(["jump", *route.command], route.home)]

    (route,) = Jumping(settings_with()).connect(INSTANCE, "pass", None)
    assert route.command[:2] == ["jump", "ssh"]


def test_the_built_in_providers_settings_are_still_attributes():
    settings = settings_with(instance_type="GPU.H100_1x")
    assert (settings.instance_type, settings.session_cost) == ("GPU.H100_1x", 100)
    assert not hasattr(settings, "absent")
