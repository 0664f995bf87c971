"""A rental as the API shows it. On its own it is someone else's, with no container behind it."""

import secrets
import time

from tests.simulators.relay import LOOPBACK
from tests.simulators.vast.ledger import Ledger
from tests.simulators.vast.market import DEFAULT_DISK_GB

PULLING = "f1555660aa88: Download complete"


class Rental:
    direct = proxy = None
    has_container = False
    log = ""

    def __init__(self, id, offer, request):
        self.id, self.offer, self.request = id, offer, request
        self.label = request.get("label")
        self.runtype = request.get("runtype") or ("ssh" if request.get("args") is None else "args")
        self.api_key = secrets.token_hex(32)
        self.created_at = time.time()
        self.destroyed_at = self.destroyed_by = None
        self.actual_status = self.intended_status = self.contract_state = "running"
        self.status_msg = None
        self.ssh_keys = []
        self.ledger = Ledger(offer, request.get("disk") or DEFAULT_DISK_GB, request.get("price"))
        self._jupyter_token = secrets.token_hex(32)

    def __repr__(self):
        state = "destroyed" if self.destroyed_at else self.actual_status
        return f"<{type(self).__name__} {self.id} {self.label!r} {state}>"

    def row(self):
        offer_fields = self.offer.keys() - {"reliability", "rentable", "rented", "ask_contract_id"}
        return {
            **{name: value for name, value in self.offer.items() if name in offer_fields},
            "id": self.id,
            "label": self.label,
            "actual_status": self.actual_status,
            "intended_status": self.intended_status,
            "cur_state": self.contract_state,
            "next_state": self.contract_state,
            "status_msg": self.status_msg,
            "start_date": self.created_at,
            "dph_base": self.ledger.gpu.per_hour,
            "dph_total": self.ledger.per_hour,
            "disk_space": self.request.get("disk") or DEFAULT_DISK_GB,
            "is_bid": self.request.get("price") is not None,
            "image_uuid": self.request.get("image"),
            "image_runtype": self.runtype,
            "image_args": self.request.get("args") or [],
            "onstart": self.request.get("onstart"),
            "extra_env": [list(pair) for pair in (self.request.get("env") or {}).items()],
            "jupyter_token": self._jupyter_token,
            "public_ipaddr": LOOPBACK,
            "ssh_host": self.proxy and LOOPBACK,
            "ssh_port": self.proxy and self.proxy.port - ("jupyter" in self.runtype),
        }

    def listed_row(self):
        return self.row()

    def appears_in_list(self):
        return True

    def attach_key(self, public_key):
        self.ssh_keys.append(public_key)

    def start(self):
        self.actual_status = self.intended_status = self.contract_state = "running"

    def stop(self):
        self.actual_status, self.intended_status = "exited", "stopped"
        self.contract_state = "stopped"

    def destroy(self, by):
        if self.destroyed_at is None:
            self.ledger.gpu.stop()
            self.ledger.disk.stop()
            self.destroyed_by, self.destroyed_at = by, time.time()
