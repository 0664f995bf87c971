"""Providers that are written against the first release's contract."""

import importlib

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

INSTANCE = Instance("1", "label", Status.RUNNING, "gpu1")
# What that release's manual and example imported.
IMPORTS = {
    "hookspecs": "hookimpl pytest_remotegpu_providers",
    "errors": "UsageProblem KeyRefused NoOffers OfferTaken RentingRefused ProviderError",
    "providers": "Launch Provider Route Tunnel Workload load_provider",
    "providers.base": "OwnedProvider Provider Transport MACHINE_HOME patiently",
    "providers.container": "ContainerProvider PORT",
    "providers.http": "Answer Http Limiter PlainTransport base_url key_from real_keys",
    "providers.api": "ApiProvider destroy_each seconds_of",
    "providers.gpus": "Flavor offers_from",
    "providers.vast": "VastProvider",
    "testing": "Backend ProviderContract",
    "core.model": "Instance Offer Status",
    "settings": "Settings load_settings",
    "agent.boot.watchdog": "Watchdog",
}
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
