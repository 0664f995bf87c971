"""GPU facts, and offers from fixed kinds of machine."""

import pytest

from pytest_remotegpu.core.fleet.offers import Demand, shortlist
from pytest_remotegpu.errors import NoOffers
from pytest_remotegpu.providers.gpus import Flavor, facts_of, offers_from
from tests.providers.support import settings_with

FLAVORS = [
    Flavor("b200", "B200", 6.0),
    Flavor("l4x4", "L4", 3.8, count=4),
    Flavor("l4x1", "L4", 0.8, ram_gb=30, cores=8, disk_gb=400),
    Flavor("t4", "T4", 0.4, ram_gb=15, cores=4, disk_gb=50),
    Flavor("v100", "V100", 0.2),
    Flavor("new", "X900", 9.0, vram_gb=500),
]


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("NVIDIA GeForce RTX 4090", (24, 8.9)),
        ("Tesla T4", (16, 7.5)),
        ("NVIDIA A100-SXM4-80GB", (80, 8.0)),
        ("A10G", (24, 8.6)),
        ("l40s", (48, 8.9)),
        ("RTX 3080 Ti", (12, 8.6)),
        ("NVIDIA RTX 6000 Ada Generation", (48, 8.9)),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (96, 12.0)),
        ("A1000", None),
        ("", None),
    ],
)
def test_facts(name, facts):
    assert facts_of(name) == facts


@pytest.mark.parametrize(
    ("options", "cuda", "flavors"),
    [
        ({}, 12.8, ["t4", "l4x1", "b200", "new"]),
        ({}, 12.4, ["t4", "l4x1", "new"]),
        ({"capability": "7.0", "max_price": "0.4"}, None, ["v100", "t4"]),
        ({"capability": "8.9"}, None, ["l4x1", "b200"]),
        ({"count": "2"}, None, ["l4x4"]),
        ({"type": "nvidia l4,T4"}, None, ["t4", "l4x1"]),
        ({"type": "l4x4"}, None, ["l4x4"]),
        ({"vram": "200"}, None, ["new"]),
        *(
            ({name: "7" if name == "cores" else "60", "max_price": "4"}, None, [flavor])
            for name, flavor in [("ram", "l4x4"), ("cores", "l4x1"), ("disk", "l4x1")]
        ),
    ],
)
def test_offers_follow_the_settings(options, cuda, flavors):
    offers = offers_from(FLAVORS, settings_with(**options), cuda)
    assert [*dict.fromkeys(offer.flavor for offer in offers)] == flavors


def test_one_flavor_has_a_host_for_every_shard_and_spare():
    offers = offers_from(FLAVORS, settings_with(shards="5", count="4"), None)
    assert len({offer.id for offer in shortlist(offers, Demand(5), None)}) == 20
    assert (offers[0].count, offers[0].vram_gb, offers[0].capability) == (4, 24, 8.9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"type": "L4", "max_price": "0.5"}, r"meets max-price=0.5. .* L4 \(24 GB\) at \$0.800/h"),
        ({"vram": "900"}, "meets vram=900"),
        ({"vram": "900", "count": "8"}, "meets all of: vram=900, count=8"),
    ],
)
def test_no_offer_names_the_culprit(options, words):
    with pytest.raises(NoOffers, match=words):
        offers_from(FLAVORS, settings_with(**options), None)
