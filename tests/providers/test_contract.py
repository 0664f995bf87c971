"""The public contract suite, on the providers local, ssh and vast."""

import contextlib
from pathlib import Path
from typing import ClassVar

import pytest

from pytest_remotegpu.testing import Backend, ProviderContract
from tests.simulators.login import OwnHosts

NOTHING_IS_RENTED = {
    "lost_create": "a launch sends no request",
    "paged_list": "there is no account to list",
    "foreign_machines_untouched": "there is no account, and `reap` has nothing to destroy",
}


class Vast(Backend):
    def __init__(self, sim):
        self.sim = sim

    def env(self):
        return self.sim.env()

    def billing(self):
        return self.sim.billing()

    def add_foreign(self, count):
        self.sim.add_foreign(count, label="remotegpu-my-own-box")

    def foreign(self):
        return [each for each in self.sim.foreign if not each.destroyed_at]

    def lose_next_create(self):
        self.sim.inject("create_lost", variant="reset")

    def hold_boot(self):
        self.sim.inject("slow_pull", variant="never", times=None)


@pytest.mark.machines
class TestVast(ProviderContract):
    provider_name = "vast"

    @pytest.fixture
    def backend(self, sim):
        return Vast(sim)


class ThisComputer(Backend):
    def __init__(self, folder):
        self.folder = folder

    def env(self):
        return {"TMPDIR": str(self.folder)}

    def billing(self):
        """The processes that have inherited `env`."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"TMPDIR={self.folder}".encode() in path.read_bytes().split(b"\0"):
                    found.append(path.parent.name)
        return found


@pytest.mark.machines
class TestLocal(ProviderContract):
    provider_name = "local"
    not_applicable: ClassVar = NOTHING_IS_RENTED

    @pytest.fixture
    def backend(self, tmp_path_factory):
        return ThisComputer(tmp_path_factory.mktemp("local"))


@pytest.mark.machines
class TestSsh(ProviderContract):
    provider_name = "ssh"
    not_applicable: ClassVar = NOTHING_IS_RENTED

    @pytest.fixture
    def backend(self, tmp_path, image, monkeypatch):
        monkeypatch.setenv("REMOTE_GPU_SHARDS", "1")
        with OwnHosts(tmp_path, image, "one,two") as hosts:
            yield hosts


@pytest.mark.parametrize("declared", [{"launch": "hard"}, {"paged_list": " "}, {"pages": "none"}])
def test_only_some_cases_can_be_left_out_and_only_with_a_reason(declared):
    with pytest.raises(TypeError, match="not_applicable"):
        type("TestLazy", (ProviderContract,), {"not_applicable": declared})
