import ast
import os

import pytest

from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.links.bundle import logs_bundle, logs_modules
from pytest_remotegpu.protocol.spec import JobSpec
from pytest_remotegpu.providers.base import Launch
from pytest_remotegpu.providers.vast import VastProvider
from pytest_remotegpu.providers.vast.onstart import onstart_script

ROOMS = (VastProvider.traits.variables_room, VastProvider.traits.loader_room)


def make_job(**settings):
    job = dict.fromkeys(JobSpec.__annotations__)
    usual = {"isolate": "none", "workers": 1, "install": "pip install -e .", "keep_torch": True}
    return {**job, **usual, "source": {"clone": "git"}, "needs": {"pytest": 8}, **settings}


def room_left(job):
    loader, variables = logs_bundle({"job": job}, 10**6, 10**6)
    return sum(ROOMS) - len(loader) - sum(map(len, variables.values()))


def test_the_largest_job_fits_in_a_request():
    with pytest.raises(UsageError, match="too long for the logs link"):  # noqa: PT012
        for size in range(4_000, 20_000, 100):
            start = {"job": make_job(env={"A": os.urandom(size).hex()})}
            loader, variables = logs_bundle(start, *ROOMS)
            script = onstart_script(Launch("label", 1e9, 1e9, None, loader), "https://host", 180)
            assert len(script) < 16_000
            assert script.isascii()
            assert sum(len(name) + len(value) for name, value in variables.items()) < 32_000
    assert size > 4_000


@pytest.mark.slow
def test_two_thousand_file_names_fit():
    assert room_left(make_job(args=[f"tests/ops/test_kernel_{n}.py" for n in range(2000)])) > 0


def test_a_job_with_every_feature_leaves_room_for_its_arguments():
    only_live = ("shortcuts", "preload", "preload_after_crash", "command", "keep")
    only_live += ("own_environment",)
    only_live += ("caches", "setup_output", "adopt_orphans", "watch_files", "sync_back", "debugger")
    settings = {name: True for name in JobSpec.__annotations__ if name not in only_live}
    job = make_job(**{**settings, "isolate": "file", "workers": 4, "check": None, "source": {}})
    assert room_left(job) > 1000
    for text in logs_modules(job).values():
        for node in ast.walk(ast.parse(text, feature_version=(3, 9))):
            if getattr(node, "name", None) and node.name.startswith("pytest_"):
                assert all(each.arg.islower() for each in node.args.args), node.name
