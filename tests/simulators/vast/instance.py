"""The life of a rented instance: pull, run, restart, stop and destroy, with its faults."""

import re
import threading
import time

from tests.simulators.relay import LOOPBACK
from tests.simulators.vast.faults import BOOT_ERRORS
from tests.simulators.vast.machine import TMUX_HOOK, Machine, gpus_of, needs_compat_driver
from tests.simulators.vast.rental import PULLING, Rental

# They grow so that a script which exits at once does not keep a core busy.
RESTART_DELAYS = (0.1, 0.2, 0.5, 1, 2)


class Instance(Rental):
    def __init__(self, sim, id, offer, request, faults):
        super().__init__(id, offer, request)
        self.starts = 0
        self.actual_status = None
        self._sim, self._faults = sim, faults
        self._lock = threading.RLock()
        self._halted = threading.Event()  # Each start has its own.
        self._halted.set()
        self._born, self._first_start = time.monotonic(), None
        self._lists_missed = self._listings = 0
        self._pulled = self._closed = False

        folder, clock = sim.folder / f"instance-{id}", self._fault("wrong_clock")
        bad_gpu = bool(self._fault("bad_gpu", "cuda_804"))
        container = sim.image.container(
            folder, gpus_of(offer), bad_gpu, clock.seconds if clock else 0
        )
        if self._fault("bad_gpu", "compat_driver") or needs_compat_driver(request["image"], offer):
            sim.image.put_compat_driver_first(container)
        if re.match("python:|debian", request["image"]):
            (folder / "bashrc").write_text(TMUX_HOOK)
            container.login_env["BASH_ENV"] = str(folder / "bashrc")
        self._machine = Machine(folder, container, self.runtype, offer.get("direct_port_count"))
        self.home, self.python = container.home, container.python
        self.sshd = self._machine.sshd
        self.direct, self.proxy = self._machine.direct, self._machine.proxy
        if self.sshd:
            self._break_ssh()

    @property
    def log(self):
        """All that the container has printed, uncut, even once it is destroyed."""
        return self._machine.log.text()

    @property
    def has_container(self):
        return self.starts > 0 and self.destroyed_at is None

    @property
    def reaches_api(self):
        return not self._suffers("watchdog_blocked", "unreachable")

    def pids(self):
        return self._machine.pids()

    def write_log(self, text):
        self._machine.log.add_lines(text)

    def refuse_logins(self, refusing=True):
        self.sshd.refuse_logins(refusing)
        if refusing:
            self.write_log("Authentication refused: bad ownership or modes")

    def attach_key(self, public_key):
        super().attach_key(public_key)
        if self.sshd and not self._fault("ssh_trouble", "key_ignored"):
            self.sshd.authorize(public_key)

    def row(self):
        row = super().row()
        published = self.direct and not self._suffers("ssh_trouble", "late_ports")
        if row["actual_status"] == "running" and published:
            row["ports"] = {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(self.direct.port)}]}
        if row["actual_status"] == "running" and self._suffers("early_start"):
            row.update(actual_status=None, status_msg=None)
            if self._fault("early_start", "null_status"):
                row.pop("ports", None)
        return row

    def listed_row(self):
        self._listings += 1
        if self._listings == 1 and self._fault("never_starts", "stopped_at_first"):
            return {**self.row(), "actual_status": "loading", "intended_status": "stopped"}
        return self.row()

    def appears_in_list(self):
        if not (lag := self._fault("list_lag")):
            return True
        self._lists_missed += 1
        return self._lists_missed > lag.calls and _has_passed(lag.seconds, self._born)

    def start(self):
        with self._lock:
            if self._closed or not self._halted.is_set():
                return
            self._halted = threading.Event()
            self.intended_status = self.contract_state = "running"
            if self._pulled:
                self._run()
            else:
                self._pull()

    def stop(self):
        with self._lock:
            self._halt()
            self.intended_status = self.contract_state = "stopped"
            self.actual_status = "exited" if self.starts else "created"

    def outbid(self, status="exited"):
        with self._lock:
            self.stop()
            if status == "stopped":
                self.actual_status, self.intended_status = "stopped", "running"

    def go_offline(self, status="offline"):
        with self._lock:
            for relay in self._machine.relays:
                relay.refuse()
                relay.freeze()
            self._halt()
            self.ledger.disk.stop()
            self.actual_status = status

    def restart(self, down_for=0):
        with self._lock:
            if self._halted.is_set() or not self.starts:
                raise RuntimeError(f"{self!r} is not running")
            self._halted.set()
            self._machine.kill()
            self._halted = threading.Event()
            if down_for:
                self.actual_status = "exited"
                self._later(down_for, self._run)
            else:
                self._run()

    def destroy(self, by):
        with self._lock:
            self.close()
            super().destroy(by)

    def close(self):
        """Free all that it holds on this machine, and leave its record as it is."""
        with self._lock:
            self._closed = True
            self._halt()
            self.ledger.disk.stop()
            self._machine.close()

    def _halt(self):
        self._halted.set()
        self._machine.kill()
        self.ledger.gpu.stop()

    def _fault(self, name, variant=None):
        named = (fault for fault in self._faults if fault.name == name)
        return next((fault for fault in named if variant in (None, fault.variant)), None)

    def _suffers(self, name, variant=None):
        """Whether a fault that lasts some seconds from the first start is still on."""
        fault = self._fault(name, variant)
        return bool(fault) and not _has_passed(fault.seconds, self._first_start)

    def _later(self, seconds, action, once=None):
        """Act `seconds` after `once(halted)` returns, unless the instance is halted first."""
        halted = self._halted

        def wait_and_act():
            if once:
                once(halted)
            halted.wait(seconds)
            with self._lock:
                if not halted.is_set():
                    action()

        self._sim.in_background(wait_and_act)

    def _pull(self):
        self.actual_status, self.status_msg = "loading", PULLING
        if self._fault("never_starts", "stopped"):
            self.intended_status = "stopped"
            return
        self.ledger.downloaded_gb = self._sim.image_gb
        if error := self._fault("boot_error"):
            if error.variant in ("manifest_unknown", "unauthorized", "access_denied"):
                self.ledger.downloaded_gb = 0
            self.actual_status = error.status
            self.status_msg = BOOT_ERRORS[error.variant].format(image=self.request["image"])
        elif not self._fault("slow_pull", "never"):
            slow = self._fault("slow_pull")
            self._later(slow.seconds if slow else 0, self._run)

    def _run(self):
        self._pulled = True
        late_sshd = self._fault("ssh_trouble", "late_sshd")
        if late_sshd and self.sshd:
            self._later(late_sshd.seconds, self._machine.start_sshd)
        elif self.sshd:
            self._machine.start_sshd()
        scripts = [self.request.get("onstart") or "", *(self.request.get("args") or [])]
        if self._fault("mangled_onstart"):
            scripts = [re.sub(r"\$(\{.*?\}|\w*)", "", script) for script in scripts]
        try:
            pid1 = self._machine.start(scripts[0], scripts[1:], self._variables())
        except FileNotFoundError as missing:
            self.actual_status = "created"
            self.status_msg = f"Error response from daemon: OCI runtime create failed: {missing}"
            return
        if not self.starts:
            self._first_start = time.monotonic()
            self._schedule_faults()
        self.starts += 1
        self.ledger.gpu.start()
        self.status_msg = f"success, running {self.request['image']}" + "/ssh" * bool(self.sshd)
        self.actual_status = "running"
        self._later(0, self._restart_after_exit, once=lambda halted: pid1.wait())

    def _restart_after_exit(self):
        self.restart(down_for=RESTART_DELAYS[min(self.starts, len(RESTART_DELAYS)) - 1])

    def _variables(self):
        requested = self.request.get("env") or {}
        variables = {
            # Vast does not set this one. It keeps a watchdog from calling the real service.
            "VAST_URL": self._sim.url,
            **self._sim.account_variables,
            **{name: value for name, value in requested.items() if not name.startswith("-")},
            "CONTAINER_ID": str(self.id),
            "VAST_CONTAINERLABEL": f"C.{self.id}",
            "GPU_COUNT": str(len(gpus_of(self.offer))),
            "PUBLIC_IPADDR": LOOPBACK,
        }
        if self.direct:
            variables["VAST_TCP_PORT_22"] = str(self.direct.port)
        if not self._fault("watchdog_blocked", "no_key"):
            variables["CONTAINER_API_KEY"] = self.api_key
        return variables

    def _break_ssh(self):
        for variant, relay in (("dead_direct", self.direct), ("dead_proxy", self.proxy)):
            if relay and self._fault("ssh_trouble", variant):
                relay.refuse()
            if relay and (drop := self._fault("ssh_trouble", "drop_mid_copy")):
                relay.cut_after(drop.nbytes)
        if self._fault("ssh_trouble", "key_refused"):
            self.refuse_logins()

    def _schedule_faults(self):
        if self.sshd and (refusal := self._fault("ssh_trouble", "key_refused")):
            self._later(refusal.seconds, lambda: self.refuse_logins(False))
        for fault in self._faults:
            if hasattr(fault, "when_log"):
                self._sim.in_background(self._strike_mid_run, fault)

    def _strike_mid_run(self, fault):
        # Not through _later: it has to outlast restarts, and may lock other instances.
        while fault.when_log and fault.when_log not in self.log:
            if self._closed or self._sim.closing.wait(0.02):
                return
        if self._sim.closing.wait(fault.after):
            return
        with self._lock:
            if self._halted.is_set():
                return
            if fault.name == "outbid":
                self.outbid(fault.variant)
            elif fault.name == "host_offline":
                self.go_offline(fault.variant)
            elif fault.name == "vanish":
                self.destroy(by=None)
            elif fault.name == "restart":
                self.restart(fault.down_for)
        if fault.name == "no_credit":
            self._sim.run_out_of_credit()


def _has_passed(seconds, since):
    return seconds is not None and since is not None and time.monotonic() - since >= seconds
