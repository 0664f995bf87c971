"""The one I/O loop: performs the core's actions on threads, and feeds it their events."""

from __future__ import annotations

import contextlib
import queue
import shutil
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from ..core import model
from ..core.decode import Validator
from ..core.fleet.machine import Machine
from ..core.matrix import Stop
from ..core.model import Event, Notice
from ..core.run import Run
from ..errors import ProviderError, RemoteGpuError, RentingRefused, UsageError
from ..frontend.terminal import Console
from ..job.job import Job
from ..job.spec import Specs, artifact_limit
from ..links.base import Link
from ..links.logs import LogsLink
from ..links.stream import QUIT_S, StreamLink
from ..project.worktree import WorkTree, pack
from ..protocol.commands import Start
from ..providers.base import Launch
from ..state.ledger import Ledger
from .awake import stay_awake
from .reap import destroy_confirmed
from .warm_pool import Keeping

_TICK_S = 0.1
_INTERRUPTED = 2
_SHOWN = (Notice, model.ShowLog, model.ShowProgress)
_STUCK_AFTER_S = 1.0


class Controller:
    """Only the main thread calls its methods; other threads only post to its queue."""

    def __init__(
        self,
        job: Job,
        specs: Specs,
        budget: float,
        mask: Callable[[str], str],
        console: Console,
    ) -> None:
        self.job = job
        self.provider = provider = job.provider
        self._specs = specs
        self._mask = mask
        self._console = console
        self._show = console.show
        self._events: queue.SimpleQueue[Event | Notice | Callable[[], None] | None]
        self._events = queue.SimpleQueue()
        self._links: dict[int, Link] = {}
        self._on_logs: set[int] = set()
        self._creates: list[threading.Thread] = []
        self._folder = Path(tempfile.mkdtemp(prefix="remotegpu-"))
        over_ssh = job.source.tree and "ssh" in provider.links
        self._key = self._make_key() if over_ssh and provider.rents else None
        self.started = provider.now()
        self._keeping = Keeping(job)
        self._instances: dict[int, model.Instance] = {}
        run_id = uuid.uuid4().hex[:12]
        self.run = Run(
            job.limits(budget),
            job.plans,
            job.policy,
            (run_id, job.settings.label),
            self.started,
            live=job.source.live,
            last_gpu=job.last_gpu,
            warm=self._keeping.warm,
        )
        expires = self.run.fleet.latest + 3600
        self._ledger = (
            Ledger(run_id, provider.account, expires) if provider.needs_sweeping else None
        )
        self._upload: Future[Path] | None = None
        self._fallback_checked = False
        self._alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._in_thread(self._guard)
        self._awake = contextlib.ExitStack()
        self._awake.enter_context(stay_awake())
        provider.debug = self._debug if job.settings.debug else provider.debug

    def _debug(self, line: str) -> None:
        self._events.put(Notice(line))

    def _make_key(self) -> Path:
        key = self._folder / "key"
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "remotegpu", "-f", str(key)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise UsageError(f"ssh-keygen failed: {done.stderr.strip()}. Use link=logs.")
        return key

    def _whole_upload(self) -> Future[Path] | None:
        if self.job.source.tree and not self._upload:
            self._upload = self._start_packing(self.job.source.tree, "tree")
        return self._upload

    def _start_packing(self, tree: WorkTree, name: str) -> Future[Path]:
        upload: Future[Path] = Future()
        self._in_thread(lambda: self._pack(tree, self._folder / f"{name}.tar.gz", upload))
        return upload

    def _pack(self, tree: WorkTree, target: Path, upload: Future[Path]) -> None:
        def warn(text: str) -> None:
            self._events.put(Notice(text, warning=True))

        try:
            archive = pack(tree, target, self.provider.secrets, warn)
        except Exception as error:
            stop = Stop(f"the working tree could not be packed: {error}")
            self._events.put(lambda: self.run.abandon(stop, self.provider.now()))
        else:
            upload.set_result(archive)

    def wake(self) -> None:
        """For a signal handler, which must take no lock."""
        self._alarm.put(True)
        self._events.put(None)

    def _guard(self) -> None:
        """After a signal, destroy even if the main thread is stuck, as on a pipe that is full."""
        if self._alarm.get():
            self.provider.renting_stopped.set()
            time.sleep(_STUCK_AFTER_S)
            if not self.run.over:
                self.destroy_without_the_core()

    def step(self, wait: bool = True) -> None:
        """Handle one event, or a tick of the clock."""
        self._perform_actions()
        try:
            event = self._events.get(wait, _TICK_S)
        except queue.Empty:
            event = None
        if isinstance(event, Notice):
            self._show(event)
        elif callable(event):
            event()
        else:
            self.run.handle(event, self.provider.now())
            if isinstance(event, model.Received):
                self._links[event.machine].handled()
        self._perform_actions()

    def stop(self, stop: Stop) -> None:
        """Rent no more, and send the requests to destroy."""
        self.provider.renting_stopped.set()
        self.run.abandon(stop, self.provider.now())
        self._perform_actions()

    def interrupt(self, signal_name: str) -> None:
        self.stop(Stop(f"the run was interrupted by {signal_name}", exit_code=_INTERRUPTED))

    def _in_thread(self, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        return thread

    def _ask(
        self, call: Callable[[], Event], failure: Callable[[RemoteGpuError], Event]
    ) -> threading.Thread:
        """Every request gets its answer, whatever the provider raises."""

        def work() -> None:
            try:
                event = call()
            except RemoteGpuError as error:
                event = failure(error)
            except Exception as error:
                event = failure(ProviderError(f"{self.provider.name} failed with {error!r}"))
            self._events.put(event)

        return self._in_thread(work)

    def _perform_actions(self) -> None:
        if self.run.over:
            self.provider.renting_stopped.set()
        actions, self.run.actions[:] = self.run.actions[:], []
        # Notices last: a terminal that blocks or fails must not hold up a destroy.
        for action in sorted(actions, key=lambda action: isinstance(action, _SHOWN)):
            self._perform(action)
        if self.run.ssh_is_failing and not self._fallback_checked:
            self._fallback_checked = True
            self._in_thread(self._check_fallback)

    def _check_fallback(self) -> None:
        if self._specs.prepare_fallback():
            self._events.put(self.run.allow_fallback)

    def _perform(self, action: model.Action) -> None:
        provider = self.provider
        match action:
            case model.Search(kind):
                self._whole_upload()
                self._ask(
                    lambda: model.Searched(self.job.offers(kind), None, kind),
                    lambda e: model.Searched([], e, kind),
                )
            case model.Create(number):
                if action.assignment is not None:
                    self._on_logs.add(number)
                thread = self._ask(
                    lambda: self._create(action), lambda e: model.Created(number, None, e)
                )
                self._creates.append(thread)
            case model.List(labels):
                self._ask(
                    lambda: model.Listed(provider.instances(labels)), lambda e: model.Listed([], e)
                )
            case model.Destroy(ids):
                self._ask(lambda: self._destroy(ids), lambda e: model.DestroyAnswered(ids, e))
            case model.Connect(number, instance):
                self._instances[number] = instance
                self._link(number).connect(instance)
            case model.TakeWarm(instance_id):
                self._keeping.take(instance_id)
            case model.LeaveWarm(number):
                self._leave(self.run.fleet.machines[number])
            case model.Send(number, message):
                self._link(number).send(message)
            case model.Lease(number, until):
                self._link(number).lease(until)
            case model.Disconnect(number):
                self._link(number).close()
            case model.ShowLog(name, step, text) if self._console.github:
                self._console.github.setup_log(name, step, text)
            case model.ShowProgress(name, text):
                self._console.setup_output(name, text)
            case Notice():
                self._show(action)

    def _create(self, action: model.Create) -> Event:
        public_key = loader = None
        variables: dict[str, str] = {}
        try:
            if action.assignment is not None:
                loader, variables = self._specs.for_logs_link(action.assignment, action.offer.count)
            elif self._key:
                public_key = self._key.with_suffix(".pub").read_text().strip()
            if self._ledger:
                self._ledger.attempt(action.label)
        except (OSError, UsageError) as error:
            raise RentingRefused(f"the request could not be prepared: {error}") from None
        latest = self.run.fleet.latest
        launch = Launch(action.label, action.paid_until, latest, public_key, loader, variables)
        return model.Created(action.machine, self.provider.launch(action.offer, launch))

    def _leave(self, machine: Machine) -> None:
        try:
            self._keeping.leave(machine, self._instances[machine.number], self._key)
        except OSError as error:
            # Not through the queue: until the core knows, it takes the run to be settled.
            failed = model.KeepFailed(machine.number, f"its record could not be stored ({error})")
            self.run.handle(failed, self.provider.now())

    def _destroy(self, ids: tuple[str, ...]) -> Event:
        self.provider.destroy(ids)
        return model.DestroyAnswered(ids)

    def _link(self, number: int) -> Link:
        if number not in self._links:
            machine = self.run.fleet.machines[number]
            live = number not in self._on_logs
            validator = Validator(str(self.job.layout.root), self._mask, artifact_limit(live))
            common = (number, validator, self._events.put, self.provider)
            deleted: list[str] = []
            if machine.was_warm:
                changed, deleted = self._keeping.changes(machine)
                key, upload = (
                    self._keeping.key_of(machine),
                    self._start_packing(changed, machine.name),
                )
                link: Link = StreamLink(*common, key, upload)
            elif live:
                link = StreamLink(*common, self._key, self._whole_upload())
            else:
                link = LogsLink(*common)
            if live:
                spec = self._specs.for_machine(
                    self.run.place_of(machine), machine.offer.count, True, deleted
                )
                link.send(Start(do="start", job=spec))
            self._links[number] = link
        return self._links[number]

    def destroy_without_the_core(self) -> list[str]:
        """The last resort, if the main thread fails us. Returns what may still be there."""
        self.provider.renting_stopped.set()
        machines = self.run.survivors()
        with contextlib.suppress(ProviderError):
            if known := [machine.id for machine in machines if machine.id]:
                self.provider.destroy(known)
        for thread in self._creates:
            thread.join(40)
        labels = [machine.label for machine in machines]
        try:
            listed = [each for each in self.provider.instances(labels) if each.label in labels]
        except ProviderError:
            return [machine.id or machine.label for machine in machines]
        return [each.id for each in destroy_confirmed(self.provider, listed)]

    def close(self, all_gone: bool) -> None:
        self._alarm.put(False)
        for link in self._links.values():
            link.close()
        deadline = time.monotonic() + (1 if self.provider.rents else QUIT_S + 2)
        for link in self._links.values():
            link.join(max(0, deadline - time.monotonic()))
        self._keeping.close(all_gone)
        if self._ledger:
            # A request that was never answered clearly may yet turn into a machine.
            self._ledger.close(all_gone and not self.run.fleet.any_unclear)
        shutil.rmtree(self._folder, ignore_errors=True)
        self._awake.close()
