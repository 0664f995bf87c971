import pytest

from pytest_remotegpu.testing import Backend, ProviderContract

pytestmark = pytest.mark.machines


class Endpoint(Backend):
    def __init__(self, sim):
        self.sim = sim

    def env(self):
        return self.sim.env()

    def billing(self):
        return self.sim.billing()

    def add_foreign(self, count):
        self.sim.add_foreign(count)

    def foreign(self):
        return [each for each in self.sim.foreign if not each.destroyed_at]

    def lose_next_create(self):
        self.sim.disturb("worker", "/session/create", "lost")


class TestVastServerless(ProviderContract):
    provider_name = "vast-serverless"

    @pytest.fixture
    def backend(self, warm):
        return Endpoint(warm)
