"""The loop of a run, on a thread of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import threading
import time
import traceback

from ..core import model
from ..core.matrix import Stop
from ..core.outputs import Delivered, Output
from ..core.records import Artifact, Changes, FilePart, Note
from ..core.run import Run
from ..core.verdict import INTERRUPTED
from ..errors import ProviderError, RemoteGpuError
from ..state.hosts import remember_hosts
from ..state.spending import new_run_id
from ..text import make_safe
from .actions import Performer, Posted
from .artifacts import Artifacts
from .awake import stay_awake
from .events import Collected, Ended, EngineEvent, Settled, end_of, progress_of
from .spec import RunSpec
from .sync_back import SyncBack, SyncResult
from .warm_pool import WarmPool

_TICK_S = 0.1
# With this many events unread, the links wait for the reader, unless it has stopped reading.
_LONG_BACKLOG = 2000
_STALLED_AFTER_S = 1.0
_WAIT_FOR_CHARGES_S = 2.0


class Engine:
    """Its public members may be used from any thread. Once started, it always posts `Settled`."""

    def __init__(self, spec: RunSpec, run_id: str | None = None) -> None:
        self._provider = provider = spec.provider
        self._inbox: queue.SimpleQueue[Posted | None] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[EngineEvent] = queue.SimpleQueue()
        self._read_at = time.monotonic()
        self._stop: Stop | None = None
        self._started = provider.now()
        self.run_id = run_id = run_id or new_run_id()
        pool = WarmPool(spec)
        self._run = Run(
            spec.limits,
            spec.plans,
            spec.policy,
            (run_id, provider.settings.label),
            self._started,
            live=spec.live,
            last_gpu=spec.last_gpu,
            warm=pool.machines,
        )
        self._performer = Performer(spec, self._run, run_id, pool, self._inbox.put)
        self._artifacts = Artifacts(spec.here)
        self._sync = spec.tree and SyncBack(spec.tree, provider.settings.sync_back, spec.is_output)
        # The machines whose links wait for the reader to catch up.
        self._held: list[int] = []
        self._has_posted_collection = self._has_posted_end = False
        self.progress = progress_of(self._run, self._started, self._started)
        # Set once the run is over and the provider has answered each request to destroy.
        self.destroys_answered = threading.Event()
        # The answer to the latest `check_packing`.
        self.has_packed = False
        for notice in pool.notices():
            self._events.put(notice)
        if provider.settings.debug:
            provider.debug = lambda line: self._events.put(model.Notice(line))

    def start(self) -> None:
        try:
            threading.Thread(target=self._main, name="remotegpu-engine", daemon=True).start()
        except RuntimeError as error:
            self._performer.close(all_gone=True)
            raise RemoteGpuError(f"the run could not be started: {error}") from None

    def next_event(self, timeout: float) -> EngineEvent | None:
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None
        finally:
            self._read_at = time.monotonic()

    def stop(self, stop: Stop) -> None:
        """End the run at once, unless it is over. It takes no lock, for signal handlers' sake."""
        self._stop = self._stop or stop
        self._inbox.put(None)

    def interrupt(self, cause: str) -> None:
        text = f"the run was interrupted by {cause}"
        self.stop(Stop(text, exit_code=INTERRUPTED, may_keep=cause == "SIGINT"))

    def check_packing(self) -> None:
        """Ask whether the working tree may change from now on, without changing what is tested."""

        def check() -> None:
            self.has_packed = self._performer.has_packed()

        self._inbox.put(check)

    def type_into(self, debugger: model.Debugging, line: str | None) -> None:
        """`line` is as in `protocol.commands.Typed`."""
        self._inbox.put(lambda: self._run.type_into(debugger, line))

    # The rest runs on the engine's thread.

    def _main(self) -> None:
        run = self._run
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(stay_awake())
                self._step(None)
                while not run.settled(self._provider.now()):
                    self._step(self._receive())
                survivors = [m.id or f"(no id; label {m.label})" for m in run.survivors()]
            except BaseException:
                cause = "pytest-remotegpu had an internal error"
                survivors = self._end_without_the_core(Stop(cause, traceback.format_exc()))
            self._settle(survivors)

    def _receive(self) -> Posted | None:
        try:
            return self._inbox.get(timeout=_TICK_S / 10 if self._held else _TICK_S)
        except queue.Empty:
            return None

    def _step(self, posted: Posted | None) -> None:
        """Handle one event, or a tick of the clock."""
        run, now = self._run, self._provider.now()
        if self._stop:
            run.abandon(self._stop, now)
        if isinstance(posted, model.Notice):
            run.actions.append(posted)
        elif isinstance(posted, Stop):
            run.abandon(posted, now)
        elif callable(posted):
            posted()
        else:
            run.handle(posted, now)
        if isinstance(posted, model.Received):
            self._held.append(posted.machine)
        self._post_in_order(self._performer.perform_all())
        if not self._is_ahead_of_reader():
            while self._held:
                self._performer.resume_reading(self._held.pop())
        if now >= self.progress.now + _TICK_S / 2 or run.over:
            self.progress = progress_of(run, self._started, now)
        if run.over and run.fleet.inventory.teardown.all_answered:
            self.destroys_answered.set()

    def _is_ahead_of_reader(self) -> bool:
        """A short backlog is soon shown after a signal, and takes little memory."""
        is_reading = time.monotonic() < self._read_at + _STALLED_AFTER_S
        return is_reading and self._events.qsize() > _LONG_BACKLOG and not self._run.over

    def _post_in_order(self, shown: list[model.ForUser]) -> None:
        """A debugger holds back what comes after it, so the earlier tests' results go first."""
        for each in shown:
            if not isinstance(each, model.Debugging):
                self._events.put(each)
        self._post_results()
        for each in shown:
            if isinstance(each, model.Debugging):
                self._events.put(each)

    def _post_results(self) -> None:
        run = self._run
        if not run.is_collected:
            return
        if not self._has_posted_collection:
            suites = tuple(entry.collected for entry in run.entries.values() if entry.collected)
            self._events.put(Collected(suites, run.stop_reason))
            self._has_posted_collection = True
        while run.outputs:
            self._post_output(run.outputs.popleft())
        if run.over and not self._has_posted_end:
            self._events.put(self._with_files(end_of(run, self._provider.now())))
            self._has_posted_end = True

    def _with_files(self, ended: Ended) -> Ended:
        run, saved = self._run, self._artifacts
        is_complete = not (ended.stop and ended.stop.cause)
        has_tested = is_complete and run.tests_finished
        return dataclasses.replace(
            ended,
            artifacts=len(saved.written),
            artifacts_folder=saved.folder,
            unmatched_artifacts=saved.unmatched(
                self._provider.settings.artifacts if has_tested else ()
            ),
            synced=self._sync.finish(run.entries, is_complete, saved)
            if self._sync
            else SyncResult(),
        )

    def _post_output(self, output: Output) -> None:
        match output:
            case Delivered(origin, FilePart() | Changes() as record):
                if self._sync:
                    self._sync.take(origin, record)
            case Delivered(origin, Artifact() as artifact):
                try:
                    self._artifacts.write(origin.name, artifact)
                except (OSError, ValueError) as error:
                    text = make_safe(f"The artifact {artifact.path} was not saved: {error}")
                    self._events.put(Delivered(origin, Note(text)))
            case _:
                self._events.put(output)

    def _end_without_the_core(self, stop: Stop) -> list[str]:
        """After an exception in the loop, nothing in the core can be relied on to go on."""
        run = self._run
        survivors = self._performer.destroy_everything()
        self.destroys_answered.set()
        # If the core can still do so, it names each test that has no result.
        with contextlib.suppress(Exception):
            run.abandon(stop, self._provider.now())
            run.stop_reason = stop
            self._post_results()
        if not self._has_posted_collection:
            self._events.put(Collected((), stop))
        if not self._has_posted_end:
            self._events.put(Ended(stop, details=stop.details))
        return survivors

    def _settle(self, survivors: list[str]) -> None:
        inventory = self._run.fleet.inventory
        why = inventory.teardown.last_error or inventory.listing_error or "they are still listed"
        transfer_costs: dict[str, float] = {}
        try:
            self._performer.close(all_gone=not survivors)
            if self._sync:
                self._sync.close()
            for notice in self._performer.caching.close():
                self._events.put(notice)
            remember_hosts(self._run.fleet.machines, self._provider)
            self.progress = progress_of(self._run, self._started, self._provider.now())
            transfer_costs = self._fetch_transfer_costs()
        except Exception as error:
            self._events.put(model.Notice(f"Cleaning up failed with {error!r}.", warning=True))
        self._events.put(Settled(self.progress, tuple(survivors), str(why), transfer_costs))

    def _fetch_transfer_costs(self) -> dict[str, float]:
        costs: dict[str, float] = {}

        def fetch() -> None:
            with contextlib.suppress(ProviderError):
                costs.update(self._provider.transfer_costs(self._started))

        if any(machine.id for machine in self._run.fleet.machines):
            thread = threading.Thread(target=fetch, daemon=True)
            with contextlib.suppress(RuntimeError):
                thread.start()
                thread.join(_WAIT_FOR_CHARGES_S)
        return dict(costs)
