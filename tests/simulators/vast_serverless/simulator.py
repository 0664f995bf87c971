"""The simulator as a test sees it.

`sim.inject` has the account's faults. `sim.disturb(place, call, effect, times=1)` has these:

place     call                                  effect
service   a name in `service.ROUTES`            a Reply, sent instead of the real one;
worker    a path, such as "/session/create"     "reset", with no effect; or "lost", after it
service   destroy_worker                        True: the worker is among `failed_workers`

`times=None` means always.
"""

import functools
import threading
from dataclasses import dataclass

from tests.simulators.image import Image
from tests.simulators.vast import VastSimulator
from tests.simulators.vast_serverless.authority import Authority
from tests.simulators.vast_serverless.service import Service
from tests.simulators.vast_serverless.worker import Worker


@functools.cache
def worker_image(folder, **options):
    """It has the SDK already, so that no worker needs the network to install it."""
    return Image(folder, packages=("pytest", "pip", "setuptools", "vastai"), **options)


@dataclass
class Disturbance:
    place: str
    call: str
    effect: object
    times: int | None
    fired: int = 0


class ServerlessSimulator(VastSimulator):
    """The autoscaler recruits a worker when the router has none free, and never stops one."""

    def __init__(self, folder, image, **options):
        super().__init__(folder, image, **options)
        self.authority = Authority()
        # The specification's name. The command line uses "autojobs".
        self.groups_path = "workergroups"
        self.endpoints, self.templates, self.groups, self.disturbances = [], [], [], []
        self.bugs = self._bugs
        self._disturbing = threading.Lock()

    def __enter__(self):
        super().__enter__()
        self._service = Service(self, self._server.answer)
        self._server.answer = self._service.answer
        return self

    def env(self):
        return {
            "VAST_URL": self.url,
            "VAST_SERVERLESS_URL": self.url,
            "VAST_API_KEY": self.api_key,
            "REMOTE_GPU_PROVIDER": "vast-serverless",
            "REMOTE_GPU_ENDPOINT": "tests",
        }

    def workers(self, endpoint=None):
        """Those that bill, with or without a session."""
        return [each for each in super().billing() if endpoint in (None, each.endpoint)]

    def billing(self):
        """The sessions that are open, each of which keeps its worker from being stopped."""
        return [session["session_id"] for each in self.workers() for session in each.sessions()]

    def add_foreign_endpoint(self, name):
        return self._service.new_endpoint({"endpoint_name": name})

    def disturb(self, place, call, effect, times=1):
        self.disturbances.append(Disturbance(place, call, effect, times))
        return self.disturbances[-1]

    # The rest is for the handlers.

    def strikes(self, place, call):
        with self._disturbing:
            for each in self.disturbances:
                due = each.times is None or each.fired < each.times
                if due and each.place == place and each.call in (call, "any"):
                    each.fired += 1
                    return each.effect
        return None

    def recruit(self, offer, endpoint, template):
        worker = Worker(self, next(self._ids), dict(offer), endpoint, template)
        self.instances.append(worker)
        worker.start()
