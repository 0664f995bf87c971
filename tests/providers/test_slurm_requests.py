"""What provider `slurm` makes of settings and of Slurm's output, with no cluster."""

import argparse

import pytest

from pytest_remotegpu.errors import NoOffers, UsageError
from pytest_remotegpu.providers import load_provider
from pytest_remotegpu.providers.slurm.arguments import Arguments
from pytest_remotegpu.providers.slurm.gres import parse_nodes, room_for_jobs
from pytest_remotegpu.providers.slurm.jobs import parse_jobs
from pytest_remotegpu.settings import load_settings

SINFO = [
    "CLUSTER: big",
    "c1|cpu*|(null)",
    "g1|gpu|gpu:a100:4(S:0-1),shard:a100:16(S:0,1)",
    "g1|long|gpu:a100:4(S:0-1),shard:a100:16(S:0,1)",
    "g2|gpu|lscratch:800,gpu:tesla_v100-pcie-32gb:2(S:0),gpu:3090:1(S:1),gpumem:no_consume:32G",
    "g3|old|gpu:8",
]


def settings_with(**given):
    variables = {f"REMOTE_GPU_{name.upper()}": str(value) for name, value in given.items()}
    return load_settings(argparse.Namespace(), {"REMOTE_GPU_PROVIDER": "slurm"} | variables, None)


def room(partition=None, **given):
    return list(room_for_jobs(parse_nodes(SINFO), settings_with(**given), partition).items())


def test_types_and_counts():
    v100 = "tesla_v100-pcie-32gb"
    assert room() == [("", 15), ("3090", 1), (v100, 2), ("a100", 4)]
    assert room(count=3) == [("", 4), ("a100", 1)]
    assert room("old,long") == [("", 12), ("a100", 4)]
    assert room(type="NVIDIA A100,V100") == [(v100, 2), ("a100", 4)]
    assert room(vram=32) == [(v100, 2), ("a100", 4)]
    assert room(capability=8.6) == [("3090", 1)]
    with pytest.raises(NoOffers, match=r"partition old .* vram=16, count=1.*long \(4 a100\), old"):
        room("old", vram=16)


def test_the_default_partition_comes_first():
    nodes = parse_nodes(["a|main*|gpu:t4:1", "b|other|gpu:h100:1"])
    assert list(room_for_jobs(nodes, settings_with(), None)) == ["", "t4"]
    assert list(room_for_jobs(nodes, settings_with(type="H100"), None)) == ["h100"]


@pytest.mark.parametrize("line_end", [" ", "\n", "\r\n", " \\\n", " \\\r\n"])
def test_no_word_of_slurm_args_stands_alone(line_end):
    text = line_end.join(["-q short", "--mem 8G --exclusive", "--gres=tmp:10 -p a --time-min=5"])
    arguments = Arguments(settings_with(slurm_args=text))
    assert arguments.for_job("name", "gpu:1", -3)[-8:] == [
        *("--job-name=name", "--time=1", "--gres=gpu:1,tmp:10"),
        *("-qshort", "--mem=8G", "--exclusive", "-pa", "--time-min=5"),
    ]
    assert arguments.partition == "a"


@pytest.mark.parametrize(
    "text",
    [
        *("--time=0", "--tim 0", "-t0", "-Ht 0", "-J x", "--job=x", "--export=ALL", "-a 1-9"),
        *("--gres=gpu:2", "--gres=tmp:1,gpu", "--gre=tmp:1", "-G2", "-N2", "--wait", "-M other"),
        *("job.sh", "--qos=short job.sh", "-H job.sh", "--", "--qos=a : --qos=b", "--comment='x"),
    ],
)
def test_slurm_args_that_would_hide_or_free_a_job_are_refused(text):
    with pytest.raises(UsageError, match="`slurm-args`"):
        load_provider(settings_with(slurm_args=text))


@pytest.mark.parametrize(
    ("name", "value"),
    [("hosts", "one,two"), ("hosts", "-oProxyCommand=id"), ("env", "CUDA_VISIBLE_DEVICES=0")],
)
def test_bad_settings(name, value):
    with pytest.raises(UsageError, match=f"`{name}`"):
        load_provider(settings_with(**{name: value}))


@pytest.mark.parametrize(("hosts", "needed"), [("", "no sbatch here"), ("login", "OpenSSH")])
def test_missing_programs_are_named(monkeypatch, tmp_path, hosts, needed):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=needed):
        load_provider(settings_with(hosts=hosts)).check_access()


@pytest.mark.parametrize(
    ("exit_code", "gres", "named"),
    [
        ("23040", "gres:gpu:a100:1", True),  # Slurm 22.05
        ("90:0", "gres/gpu:a100:1", True),  # Slurm 26.05
        ("1:0", "gres/gpu:a100:1", False),
    ],
)
def test_each_version_of_squeue_shows_a_node_without_python(exit_code, gres, named):
    name = "remotegpu-v1-0123456789ab-m0-1800000000"
    (job,) = parse_jobs([f"7|FAILED|NonZeroExitCode|{exit_code}|1700000000|{gres}|{name}"])
    assert (job.instance().gpu, "no Python" in job.instance().detail) == ("a100", named)
