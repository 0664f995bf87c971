"""The simulator as a test sees it."""

import itertools
import secrets
import threading
from pathlib import Path

from tests.simulators import processes, sshd
from tests.simulators.image import Image
from tests.simulators.vast.api import Api
from tests.simulators.vast.faults import AT_ONCE, Fault, Faults
from tests.simulators.vast.instance import Instance
from tests.simulators.vast.market import default_offers, make_offer
from tests.simulators.vast.rental import Rental
from tests.simulators.vast.server import Server


class VastSimulator:
    """Use it in a `with` block. Leaving the block ends every process, but destroys no rental,
    so `billing()` still tells what the client left behind.
    """

    def __init__(
        self, folder, image=None, offers=None, rate_limits=False, image_gb=8.0, credit=25.0, port=0
    ):
        self.folder = Path(folder).absolute()
        self.image = image or Image(self.folder / "image")
        self.offers = default_offers() if offers is None else list(offers)
        self.rate_limits, self.image_gb, self.credit = rate_limits, image_gb, credit
        self.api_key = secrets.token_hex(32)
        # More keys that work, with the id of each one's user, and keys that get an `auth_failure`.
        self.other_keys, self.refused_keys = {}, {}
        # Saved on the account, and so given to every container.
        self.account_variables = {}
        self.url = None
        self.requests, self.instances, self.foreign = [], [], []

        # State that the handlers share.
        self.faults = Faults()
        self.taken, self.uploads, self.search_rows = {}, {}, 0
        self.renting, self.closing = threading.Lock(), threading.Event()

        self._port = port
        self._ids = itertools.count(7001)
        self._bugs = []

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self._server = Server(self._port, Api(self).answer, self._bugs)
        self.url = self._server.url
        self.in_background(self._server.serve_forever, 0.05)
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.release()
        self._server.stop()
        for instance in self.instances:
            instance.close()
        # A client would retry the 500 and hide the failure.
        if self._bugs:
            raise RuntimeError("the simulator itself failed") from self._bugs[0]

    def env(self):
        """The variables that aim a client at this simulator."""
        return {
            "VAST_URL": self.url,
            "VAST_API_KEY": self.api_key,
            "VASTAI_NO_UPDATE_CHECK": "1",
            **sshd.client_env(self.folder / "client-bin"),
        }

    wait_until = staticmethod(processes.wait_until)

    def calls(self, name):
        """The requests for one call, named as for a fault's `on=`."""
        names = ("destroy_one", "destroy_bulk") if name == "destroy" else (name,)
        return [request for request in self.requests if request.call in names]

    def billing(self):
        return [instance for instance in self.instances if instance.destroyed_at is None]

    def bill(self):
        return sum(instance.ledger.total() for instance in self.instances)

    def credit_left(self):
        return self.credit - self.bill()

    def add_foreign(self, count, label=None):
        """Add rentals of the same account that the client under test did not make."""
        added = [
            Rental(id, make_offer(id), {"image": "ubuntu:24.04", "label": label})
            for id in itertools.islice(self._ids, count)
        ]
        self.foreign.extend(added)
        return added

    def inject(self, name, times=1, skip=0, **variant):
        """Arm a fault from the table in `faults.py`, and return it."""
        fault = Fault(name, times, skip, **variant)
        if fault.targets == AT_ONCE:
            self.add_foreign(fault.count, fault.label)
            fault.fired = 1
        self.faults.injected.append(fault)
        return fault

    def release(self):
        """End every hang."""
        for fault in self.faults.injected:
            fault.release()

    def vanish(self, instance):
        instance.destroy(by=None)

    def outbid(self, instance, status="exited"):
        instance.outbid(status)

    def go_offline(self, instance, status="offline"):
        """Its connections go silent, no log upload lands, and nothing more is billed."""
        instance.go_offline(status)

    def restart(self, instance, down_for=0):
        """Kill its processes and run the script again. It reads `exited` for `down_for` seconds."""
        instance.restart(down_for)

    def run_out_of_credit(self):
        """Stop every instance, and refuse to rent more."""
        self.credit = min(self.credit, self.bill())
        for instance in self.billing():
            if instance.contract_state != "stopped":
                instance.stop()

    # The rest is for the handlers.

    def rentals(self):
        return [each for each in (*self.foreign, *self.instances) if each.destroyed_at is None]

    def find(self, id, destroyed_too=False):
        rentals = (*self.foreign, *self.instances) if destroyed_too else self.rentals()
        return next((rental for rental in rentals if rental.id == id), None)

    def rent(self, offer, body, stopped):
        faults = self.faults.for_new_instance()
        instance = Instance(self, next(self._ids), dict(offer), body, faults)
        self.instances.append(instance)
        if stopped:
            instance.stop()
        else:
            instance.start()
        return instance

    def in_background(self, function, *args):
        def run():
            try:
                function(*args)
            except Exception as bug:
                self._bugs.append(bug)

        processes.in_background(run)
