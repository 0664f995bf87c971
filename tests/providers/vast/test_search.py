"""Filters and GPU names as people write them, and what an offer is expected to cost."""

import pytest
from vastai.api.query import offers_alias, offers_fields, offers_mult, parse_query

from pytest_remotegpu.errors import NoOffers
from pytest_remotegpu.providers import Workload
from pytest_remotegpu.providers.cuda import TorchBuild
from pytest_remotegpu.providers.vast.names import NAMES, names_for
from tests.simulators.vast import make_offer

PRO_6000 = ["RTX PRO 6000", "RTX PRO 6000 Max-Q", "RTX PRO 6000 S", "RTX PRO 6000 WS"]


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ("RTX PRO 6000", PRO_6000),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", ["RTX PRO 6000 S"]),
        ("RTX 4080 Super", ["RTX 4080S"]),
        ("4080", ["RTX 4080"]),
        ("GeForce RTX 4070 Ti SUPER", ["RTX 4070S Ti"]),
        ("gtx-1660-super", ["GTX 1660 S"]),
        ("RTX8000", ["Q RTX 8000"]),
        ("Quadro RTX 6000", ["Q RTX 6000"]),
        ("RTX 6000 Ada Generation", ["RTX 6000Ada"]),
        ("A100-80GB", ["A100 PCIE", "A100 SXM", "A100 SXM4"]),
        ("NVIDIA A100-SXM4-80GB", ["A100 SXM4"]),
        ("a6000", ["RTX A6000"]),
        ("b300", ["B300", "b300"]),
        ("6070ti", ["6070ti", "RTX 6070 Ti"]),
    ],
)
def test_a_gpu_as_people_write_it(wanted, names):
    assert names_for(wanted) == names


def test_each_of_vasts_names_finds_itself():
    for name in NAMES:
        assert name in names_for(name.lower().replace(" ", "_"))


def test_a_name_with_memory_leaves_out_the_other_sizes(vast, account):
    sizes = {1: 40960, 2: 81920}
    account.offers = [make_offer(n, gpu_name="A100 SXM4", gpu_ram=mib) for n, mib in sizes.items()]
    assert [offer.id for offer in vast(type="A100-80GB").offers()] == ["2"]
    assert [offer.id for offer in vast(type="a100 40gb").offers()] == ["1"]


@pytest.mark.parametrize(
    "line",
    [
        *(f"{alias} > 1" for alias in offers_alias if alias != "display_active"),
        "display_active=false",
        "driver_version >= 535.86.05",
        "gpu_ram gte 24 cpu_ram lt 64 num_gpus neq 3 min_bid lte 0.5",
        "geolocation nin [CN,VN] mobo_name=Some_Board vms_enabled=true",
    ],
)
def test_a_filter_is_sent_as_vasts_command_line_sends_it(vast, line, monkeypatch):
    provider, sent = vast(filter=[line]), []
    monkeypatch.setattr(provider.api, "search", lambda query: sent.append(query) or [])
    with pytest.raises(NoOffers):
        provider.offers()
    for field, tests in parse_query(line, {}, offers_fields, offers_alias, offers_mult).items():
        for operator, value in tests.items():
            ours = sent[0][field][operator]
            assert ours == (value if isinstance(ours, str | list) else float(value))


def test_every_field_of_vasts_command_line_is_known(vast):
    vast(filter=[f"{field}=*" for field in offers_fields])


def test_drivers_are_compared_as_numbers(vast, account):
    drivers = {1: "580.65.06", 2: "580.105.08"}
    account.offers = [make_offer(n, driver_version=version) for n, version in drivers.items()]
    assert [offer.id for offer in vast(filter=["driver_version>=580.95"]).offers()] == ["2"]


def test_ssh_needs_a_port_and_a_host_with_few_is_expected_to_pull_slowly(vast, account):
    account.offers = [make_offer(n, direct_port_count=n) for n in (0, 2, 64)]
    plenty, few = vast().offers()
    assert (plenty.id, few.id) == ("64", "2")
    assert few.pull_s > 5 * plenty.pull_s
    assert (
        len(vast(link="logs").offers()) == len(vast(filter=["direct_port_count=any"]).offers()) == 3
    )


def test_a_model_that_the_torch_cannot_use_is_explained(vast, account):
    account.offers.append(make_offer(1, gpu_name="RTX 5060 Ti"))
    provider = vast(type="5060ti")
    provider.prepare(Workload(False, torch=TorchBuild("2.5", 12.4)))
    with pytest.raises(NoOffers, match=r"torch 2\.5 for CUDA 12\.4 runs on no GPU above"):
        provider.offers()


def test_the_transfer_is_that_of_the_image_and_the_packages(vast, account):
    account.offers = [make_offer(1, inet_down_cost=0.01)]

    def gigabytes(workload):
        provider = vast()
        provider.prepare(workload)
        return provider.offers()[0].transfer_usd / 0.01

    assert gigabytes(Workload()) == pytest.approx(6.1 + 2)
    assert gigabytes(Workload(False, torch=TorchBuild("2.5", 12.4))) == pytest.approx(8.4 + 2 + 4)
