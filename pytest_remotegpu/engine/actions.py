"""Carries out the core's actions. What is slow runs on threads, which post their answers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from ..core import model
from ..core.decode import Validator, artifact_limit
from ..core.fleet.machine import Machine
from ..core.matrix import Stop
from ..core.model import Event, ForUser, Notice
from ..core.run import Run
from ..errors import ProviderError, RemoteGpuError, RentingRefused, UsageError
from ..links.base import Link
from ..links.logs import LogsLink
from ..links.stream import QUIT_S, StreamLink
from ..project.archive import pack
from ..project.worktree import WorkTree
from ..protocol.commands import Start
from ..providers.base import Launch
from ..state.ledger import Ledger
from .caching import Caching
from .reap import destroy_confirmed
from .spec import RunSpec
from .warm_pool import WarmPool

# What other threads send to the loop. A function is called there.
Posted = Event | Notice | Stop | Callable[[], None]


def _in_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


class Performer:
    """Only the engine's thread calls its methods."""

    def __init__(
        self, spec: RunSpec, run: Run, run_id: str, pool: WarmPool, post: Callable[[Posted], None]
    ) -> None:
        self._spec, self._run, self._pool, self._post = spec, run, pool, post
        self._provider = provider = spec.provider
        self._links: dict[int, Link] = {}
        self._on_logs: set[int] = set()
        self._instances: dict[int, model.Instance] = {}
        self._creates: list[threading.Thread] = []
        self._upload: Future[Path] | None = None
        self._packings: list[Future[Path]] = []
        self._has_checked_fallback = False
        self.caching = Caching(spec.cache_folder, run.fleet, provider.now, post)
        self._folder = Path(tempfile.mkdtemp(prefix="remotegpu-"))
        self._key = self._make_key() if spec.tree and provider.traits.needs_ssh_key else None
        expires = run.fleet.latest + 3600
        self._ledger = (
            Ledger(run_id, provider.account, expires)
            if provider.traits.outlives_controller
            else None
        )

    def _make_key(self) -> Path:
        key = self._folder / "key"
        command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "remotegpu", "-f", str(key)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise UsageError(f"ssh-keygen failed: {done.stderr.strip()}. Use link=logs.")
        return key

    def perform_all(self) -> list[ForUser]:
        """Empty the run's actions, and return those that are for the user.

        If one fails, the run is abandoned. The others are still performed, since some destroy.
        """
        run, shown = self._run, []
        while run.actions:
            if run.over:
                self._provider.renting_stopped.set()
            actions, run.actions[:] = run.actions[:], []
            for action in actions:
                if isinstance(action, ForUser):
                    shown.append(action)
                    continue
                try:
                    self._perform(action)
                except Exception as error:
                    self._abandon(error)
        if run.ssh_is_failing and not self._has_checked_fallback:
            self._has_checked_fallback = True
            with contextlib.suppress(RuntimeError):
                _in_thread(self._check_fallback)
        return shown

    def _abandon(self, error: Exception) -> None:
        cause = f"this computer could not go on with the run: {type(error).__name__}: {error}"
        self._provider.renting_stopped.set()
        self._run.abandon(Stop(cause), self._provider.now())

    def _perform(self, action: model.Action) -> None:
        provider = self._provider
        match action:
            case model.Search(kind):
                self._whole_upload()
                self._ask(
                    lambda: model.Searched(self._offers(kind), None, kind),
                    lambda e: model.Searched([], e, kind),
                )
            case model.Create():
                self._start_creating(action)
            case model.List(labels):
                self._insist(
                    lambda: model.Listed(provider.instances(labels)), lambda e: model.Listed([], e)
                )
            case model.Destroy(ids):
                self._insist(lambda: self._destroy(ids), lambda e: model.DestroyAnswered(ids, e))
            case model.Connect(number, instance):
                self._instances[number] = instance
                self._link(number).connect(instance)
            case model.TakeWarm(instance_id):
                self._pool.take(instance_id)
            case model.LeaveWarm(number):
                self._leave(self._run.fleet.machines[number])
            case model.Send(number, message):
                self._link(number).send(message)
            case model.Lease(number, until):
                self._link(number).lease(until)
            case model.Disconnect(number):
                self._link(number).close()

    # The provider.

    def _answer(self, call: Callable[[], Event], failed: Callable[[RemoteGpuError], Event]) -> None:
        """Every request gets its answer, whatever the provider raises."""
        try:
            event = call()
        except RemoteGpuError as error:
            event = failed(error)
        except Exception as error:
            event = failed(ProviderError(f"{self._provider.name} failed with {error!r}"))
        self._post(event)

    def _ask(
        self, call: Callable[[], Event], failed: Callable[[RemoteGpuError], Event]
    ) -> threading.Thread:
        return _in_thread(lambda: self._answer(call, failed))

    def _insist(self, call: Callable[[], Event], failed: Callable[[RemoteGpuError], Event]) -> None:
        """Ending the machines depends on this request, so it is made even without a thread."""
        try:
            self._ask(call, failed)
        except RuntimeError as error:
            self._abandon(error)
            self._answer(call, failed)

    def _offers(self, kind: model.MachineSpec) -> list[model.Offer]:
        offers = self._spec.profile_of(kind).offers(kind)
        return [dataclasses.replace(offer, provider=self._provider.name) for offer in offers]

    def _start_creating(self, action: model.Create) -> None:
        def failed(error: RemoteGpuError) -> Event:
            return model.Created(action.machine, None, error)

        if action.assignment is not None:
            self._on_logs.add(action.machine)
        try:
            self._creates.append(self._ask(lambda: self._create(action), failed))
        except RuntimeError as error:
            self._post(failed(RentingRefused(f"the request could not be sent: {error}")))
            raise

    def _create(self, action: model.Create) -> Event:
        profile = self._spec.profile_of(self._run.fleet.machines[action.machine].kind)
        public_key = loader = None
        variables: dict[str, str] = {}
        try:
            if action.assignment is not None:
                gpus = action.offer.count
                loader, variables = profile.job_specs.for_logs_link(action.assignment, gpus)
            elif self._key:
                public_key = self._key.with_suffix(".pub").read_text().strip()
            if self._ledger:
                self._ledger.attempt(action.label)
        except (OSError, UsageError) as error:
            raise RentingRefused(f"the request could not be prepared: {error}") from None
        latest = self._run.fleet.latest
        launch = Launch(action.label, action.paid_until, latest, public_key, loader, variables)
        return model.Created(action.machine, profile.launch(action.offer, launch))

    def _destroy(self, ids: tuple[str, ...]) -> Event:
        self._provider.destroy(ids)
        return model.DestroyAnswered(ids)

    def destroy_everything(self) -> list[str]:
        """The last resort, which needs nothing of the core. Returns what may still be there."""
        provider = self._provider
        provider.renting_stopped.set()
        machines = self._run.survivors()
        with contextlib.suppress(Exception):
            if known := [machine.id for machine in machines if machine.id]:
                provider.destroy(known)
        for thread in self._creates:
            thread.join(40)
        labels = [machine.label for machine in machines]
        try:
            listed = [each for each in provider.instances(labels) if each.label in labels]
            return [each.id for each in destroy_confirmed(provider, listed)]
        except Exception:
            return [machine.id or machine.label for machine in machines]

    # The links.

    def has_packed(self) -> bool:
        """Whether the working tree has been read for every machine. It starts what is missing."""
        self._whole_upload()
        warm = (each for each in self._run.fleet.machines if each.was_warm and each.is_wanted)
        has_links = all(each.number in self._links for each in warm)
        return has_links and all(upload.done() for upload in self._packings)

    def _whole_upload(self) -> Future[Path] | None:
        if self._spec.tree and not self._upload:
            self._upload = self._start_packing(self._spec.tree, "tree")
        return self._upload

    def _start_packing(self, tree: WorkTree, name: str) -> Future[Path]:
        upload: Future[Path] = Future()
        self._packings.append(upload)

        def warn(text: str) -> None:
            self._post(Notice(text, warning=True))

        def work() -> None:
            try:
                archive = pack(tree, self._folder / f"{name}.gz", self._provider.secrets, warn)
            except Exception as error:
                self._post(Stop(f"the working tree could not be packed: {error}"))
            else:
                upload.set_result(archive)

        _in_thread(work)
        return upload

    def _check_fallback(self) -> None:
        if all(each.job_specs.prepare_fallback() for each in self._spec.profiles.values()):
            self._post(self._run.allow_fallback)

    def _link(self, number: int) -> Link:
        if number not in self._links:
            self._links[number] = self._open_link(self._run.fleet.machines[number])
        return self._links[number]

    def _open_link(self, machine: Machine) -> Link:
        spec, live = self._spec, machine.number not in self._on_logs
        validator = Validator(str(spec.root), spec.mask, artifact_limit(live))
        common = (machine.number, validator, self._post, self._provider)
        if not live:
            return LogsLink(*common)
        job_specs = spec.profile_of(machine.kind).job_specs
        job = job_specs.for_machine(self._run.place_of(machine), machine.offer.count, True)
        ask_cache = functools.partial(self.caching.ask, machine)
        if machine.was_warm and spec.tree:
            changes = self._pool.changes(machine)
            job["source"].update({"deleted": changes.to_delete, "partial": changes.is_partial})
            changed = dataclasses.replace(spec.tree, files=changes.to_send)
            upload = self._start_packing(changed, machine.name)
            link = StreamLink(*common, self._pool.key_of(machine), upload, ask_cache, was_kept=True)
        else:
            link = StreamLink(*common, self._key, self._whole_upload(), ask_cache)
        link.send(Start(do="start", job=job))
        return link

    def resume_reading(self, number: int) -> None:
        """Call this once for each `Received`."""
        self._links[number].handled()

    # The end.

    def _leave(self, machine: Machine) -> None:
        try:
            self._pool.leave(machine, self._instances[machine.number], self._key)
        except Exception as error:
            # Not through the queue: until the core knows, it takes the run to be settled.
            failed = model.KeepFailed(machine.number, f"its record could not be stored ({error})")
            self._run.handle(failed, self._provider.now())

    def close(self, all_gone: bool) -> None:
        for link in self._links.values():
            link.close()
        deadline = time.monotonic() + (1 if self._provider.traits.billed else QUIT_S + 2)
        for link in self._links.values():
            link.join(max(0, deadline - time.monotonic()))
        self._pool.close(all_gone)
        if self._ledger:
            # A request that was never answered clearly may yet turn into a machine.
            self._ledger.close(all_gone and not self._run.fleet.any_unclear)
        shutil.rmtree(self._folder, ignore_errors=True)
