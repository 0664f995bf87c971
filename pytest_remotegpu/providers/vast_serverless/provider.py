"""A machine is a session here. The workers behind the sessions belong to the autoscaler."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, TypeVar

from ...core.model import Instance, Offer, Status
from ...errors import KeyRefused, MachineGone, NoOffers, ProviderError, RentingRefused
from ...settings import Settings
from ...text import format_duration, one_line
from ..api import ApiProvider, Row, refuse_missing
from ..base import Finding, Launch, Tunnel, Workload
from ..container import ContainerProvider
from ..images import VAST_IMAGES
from ..traits import Tenancy
from ..vast.provider import saved_variables_warning
from ..vast.search import number
from . import ENDPOINT, KEY_VARIABLES, OWN_SETTINGS, SESSION_COST
from .api import ServerlessApi
from .endpoints import Endpoint, checked_name, own_endpoints, usable_endpoint
from .plan import Plan
from .pool import Pool
from .session import Request, Session

_Item = TypeVar("_Item")
_ONE_MODEL = "the router chooses the worker. Make an endpoint for each GPU model, and run on each"


def _for_each(work: Callable[[_Item], None], items: Iterable[_Item]) -> None:
    """Calls `work` in parallel, so that a worker that does not answer delays no other."""
    with ThreadPoolExecutor(64) as threads:
        for done in [threads.submit(work, item) for item in items]:
            done.result()


class VastServerlessProvider(ApiProvider, ContainerProvider):
    api: ServerlessApi
    name = "vast-serverless"
    own_settings = OWN_SETTINGS
    key_variables = KEY_VARIABLES
    traits = replace(ContainerProvider.traits, tenancy=Tenancy.REUSED, images=VAST_IMAGES)
    unsupported: ClassVar = {
        "matrix": _ONE_MODEL,
        "keep": "workers stay warm for as long as `remotegpu endpoint create --idle` says",
    }

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.api = ServerlessApi(lambda line: self.debug(line))
        self._pool = Pool(self.api)
        self.workload = Workload()
        # By id. Ended sessions are kept, so that a stale listing cannot bring one back.
        self._sessions: dict[str, Session] = {}
        self._facts: dict[str, Row] = {}
        self._slots: dict[str, int] = {}
        self._failed_ends: Counter[str] = Counter()
        self._lock = threading.Lock()

    @functools.cached_property
    def _endpoint(self) -> Endpoint:
        return usable_endpoint(self.api, checked_name(self.settings[ENDPOINT]))

    @property
    def _plan(self) -> Plan:
        assert self._endpoint.plan
        return self._endpoint.plan

    @property
    def image(self) -> str:
        return self._plan.image

    @property
    def secrets(self) -> tuple[str, ...]:
        return self.api.secrets

    def refuse_unsupported(self) -> None:
        super().refuse_unsupported()
        needs = {
            "a key. Set VAST_API_KEY, or run `vastai set api-key`": self.api.key,
            "the name of an endpoint. Make one with `remotegpu endpoint create NAME`, and set "
            "`endpoint` to that name": self.settings[ENDPOINT],
        }
        refuse_missing(self.name, needs)

    def prepare(self, workload: Workload) -> None:
        self.workload = workload
        idle = format_duration(self._plan.idle_s)
        self.traits = replace(
            self.traits,
            most_machines=self._plan.max_workers,
            when_released=f"all sessions ended; their workers bill for at least {idle} more",
        )

    def check_access(self) -> float | None:
        assert self._endpoint
        try:
            return self.api.credit()
        except KeyRefused:
            return None  # The key has just worked, so it lacks only the right to see the credit.

    def diagnose(self) -> Iterator[Finding]:
        return saved_variables_warning(self.api)

    def offers(self) -> list[Offer]:
        """One for each worker that the endpoint may have, at the most that one may cost."""
        plan, name = self._plan, self._endpoint.name
        if lacking := list(plan.shortfalls(self.settings, self.workload.cuda)):
            raise NoOffers(
                f"endpoint {name} is not sure to meet {', '.join(lacking)}. Leave that out, "
                "or make an endpoint with these settings (`remotegpu endpoint create`)"
            )
        with self._lock:
            used = Counter(slot for id, slot in self._slots.items() if self._sessions[id].gone)
        return [
            Offer(
                # A slot's host is new after each session, since its next worker may be another.
                id=f"{slot}/{used[slot]}",
                host=f"{name} slot {slot}/{used[slot]}",
                # Of several models, only the machine can say which it has.
                gpu=plan.types[0] if len(plan.types) == 1 else "",
                price_per_hour=plan.max_price,
                boot_price_per_hour=plan.max_price,
                transfer_usd=plan.transfer_usd + plan.max_price * plan.idle_s / 3600,
                vram_gb=plan.least["vram"],
                capability=plan.least.get("capability", 0.0),
                count=plan.count,
            )
            for slot in range(plan.max_workers)
        ]

    def launch(self, offer: Offer, launch: Launch) -> Instance:
        endpoint, cost = self._endpoint, self.settings[SESSION_COST]
        request = Request(
            lambda place: self.api.route(endpoint.name, endpoint.key, cost, place),
            lambda url: self._pool.worker(endpoint, url),
            lambda: self._start_body(launch),
            self.renting_stopped,
        )
        if self.renting_stopped.is_set():
            raise RentingRefused("the run has ended")
        session = Session(launch.label, endpoint, request)
        with self._lock:
            self._sessions[session.id] = session
            self._slots[session.id] = int(offer.id.partition("/")[0])
        try:
            session.claim()
        except KeyRefused:
            session.gone = True
            raise
        return self._instance(session)

    def _start_body(self, launch: Launch) -> Row:
        now = self.now()
        if launch.paid_until <= now:
            # `paid_until` passed while we waited for a worker, and has been renewed since.
            launch = replace(launch, paid_until=now + 2 * self.settings.poll)
        command = self.boot_command(launch, clock=f"{self.api.http.base}/")
        return {"command": command, "seconds": launch.latest - now}

    def connect(self, instance: Instance, source: str, key: Path | None) -> list[Tunnel]:
        session = self._sessions[instance.id]
        if session.gone:
            raise MachineGone("its session has ended")
        session.start()
        return [Tunnel(session.exchange, self.token(session.label))]

    def instances(self, labels: Collection[str] | None = None) -> list[Instance]:
        """Also takes each session that is waiting for a worker one step further."""
        _for_each(self._refresh, self._present(labels))
        if labels is None or not set(labels) <= {each.label for each in self._known()}:
            named = self.settings[ENDPOINT]
            for endpoint in [self._endpoint] if named else own_endpoints(self.api):
                self._discover(endpoint)
        return [self._instance(session) for session in self._present(labels)]

    def _known(self) -> list[Session]:
        with self._lock:
            return list(self._sessions.values())

    def _present(self, labels: Collection[str] | None = None) -> list[Session]:
        present = (session for session in self._known() if not session.gone)
        return [session for session in present if labels is None or session.label in labels]

    def _refresh(self, session: Session) -> None:
        try:
            session.refresh()
        except KeyRefused:
            raise
        except ProviderError as error:
            if self._worker_of(session):
                session.status, session.detail = Status.UNREACHABLE, str(error)
            else:
                session.gone = True

    def _worker_of(self, session: Session) -> Row | None:
        worker = session.worker
        return self._pool.running(session.endpoint).get(worker.url) if worker else None

    def _discover(self, endpoint: Endpoint) -> None:
        def ask(url: str) -> None:
            worker = self._pool.worker(endpoint, url)
            # A worker that does not answer is still loading, or will end its session itself.
            with contextlib.suppress(ProviderError):
                for held in worker.sessions():
                    session = Session(held.label, endpoint)
                    session.found(worker, held.name)
                    with self._lock:
                        self._sessions.setdefault(session.id, session)
                        self._facts[session.id] = {**rows[url], "since": self.now() - held.age_s}

        rows = self._pool.running(endpoint)
        _for_each(ask, rows)

    def _instance(self, session: Session) -> Instance:
        row = self._facts.get(session.id, {})
        return Instance(
            session.id,
            session.label,
            session.status,
            session.detail,
            gpu=one_line(str(row.get("gpu_name") or "")),
            price_per_hour=number(row, "dph_total") or 0.0,
            created_at=number(row, "since"),
        )

    def read_log(self, instance_id: str) -> str:
        if not (row := self._worker_of(self._sessions[instance_id])):
            raise ProviderError("the session has no worker")
        return self.api.log(str(row["id"]))

    def destroy(self, ids: Sequence[str]) -> None:
        if not set(ids) <= {session.id for session in self._known()}:
            self.instances()
        _for_each(self._end, [session for session in self._present() if session.id in ids])

    def _end(self, session: Session) -> None:
        try:
            session.end()
        except ProviderError:
            if row := self._worker_of(session):
                self._failed_ends[session.id] += 1
                if self._failed_ends[session.id] < 2:
                    raise
                # The worker could keep this run's files and bill for ever, so it is destroyed.
                # The session is gone only once a listing lacks its worker.
                self.api.destroy([str(row["id"])])
            else:
                session.gone = True
