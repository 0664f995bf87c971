"""One run of the shipped core on a virtual clock, with Vast's search and limits around it."""

from __future__ import annotations

import argparse
import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pytest_remotegpu.core import model
from pytest_remotegpu.core.fleet.machine import Machine
from pytest_remotegpu.core.fleet.reputation import HostOutcome, apply_history
from pytest_remotegpu.core.model import Event, Instance, Limits, Status
from pytest_remotegpu.core.records import Ready, Record
from pytest_remotegpu.core.run import Run
from pytest_remotegpu.core.shards.base import Policy
from pytest_remotegpu.core.shards.plan import PlannedFile, make_plan
from pytest_remotegpu.providers.cuda import CudaNeeds
from pytest_remotegpu.providers.images import Image, Platform
from pytest_remotegpu.providers.vast.api import VastApi, make_limiters
from pytest_remotegpu.providers.vast.provider import VastProvider
from pytest_remotegpu.providers.vast.search import OfferSearch
from pytest_remotegpu.settings import load_settings

from . import fleet_market
from .fleet_agent import Agent
from .fleet_market import DESTROY_S, GAPS, IMAGE_GB, LOGIN_S, REQUEST_S, Bucket, File, Host

START = 1_800_000_000.0
IMAGE = "image"
_SETTINGS = load_settings(argparse.Namespace(), {}, None)
_PLATFORM = Platform(Image(IMAGE, 12.8, gb=IMAGE_GB), CudaNeeds(12.8), IMAGE_GB)
# The sweep and the look at the credit, before the search.
_PREFLIGHT_S = 2 * REQUEST_S
_LINK_S = 0.05
# The longest pause between two attempts to log in.
_LOGIN_RETRY_S = 5.0
_TICK_S = 1.0
_PAGE = 25


@dataclass(eq=False)
class Box:
    host: Host
    machine: Machine
    created: float
    destroyed: float = math.inf
    is_dialled: bool = False
    agent: Agent | None = None
    ready: float | None = None


class World:
    def __init__(
        self,
        hosts: list[Host],
        suite: dict[str, File],
        durations: dict[str, float],
        shards: int | None = None,
        history: Sequence[HostOutcome] = (),
    ) -> None:
        self.hosts, self.suite, self.history = hosts, suite, history
        self.now = START + _PREFLIGHT_S
        self.boxes: dict[int, Box] = {}
        self.notices: list[str] = []
        # Requests that came too soon for the server, and offers that it has shown.
        self.throttled = self.rows = 0
        self._random = random.Random(0)
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._tickets = itertools.count()
        self._limiters, self._buckets = make_limiters(), {call: Bucket(call) for call in GAPS}
        self._handled_at, self._pages = self.now, 0
        settings, boot = _SETTINGS, VastProvider.traits.typical_boot
        files = {name: PlannedFile(file.size) for name, file in suite.items()}
        self.plan = make_plan(files, durations, shards, boot, 64)
        times = (settings.timeout, settings.boot_timeout, settings.lease, settings.poll)
        self.limits = Limits(settings.budget, *times, settings.retries, boot, hedges=True)

    def play(self, run: Run | None = None) -> World:
        plans, identity = {model.NO_MATRIX: self.plan}, ("0" * 12, "")
        self.run = run or Run(self.limits, plans, Policy(), identity, self.now, live=True)
        self._post(None)
        while not self.run.settled(self.now):
            if self._agenda and self._agenda[0][0] <= self._handled_at + _TICK_S:
                self.now, _, action = heapq.heappop(self._agenda)
                action()
            else:
                self.now = self._handled_at + _TICK_S
                self._post(None)
        tests = sum(len(file.tests) for file in self.suite.values())
        assert self.run.tests_finished == tests, f"incomplete: {self.run.not_run()[:1]}"
        assert not self.run.survivors(), "a machine is left"
        return self

    @property
    def dollars(self) -> float:
        return sum(box.host.bill(box.destroyed - box.created) for box in self.boxes.values())

    @property
    def seconds(self) -> float:
        """Until the last machine is confirmed gone."""
        return self.now - START

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._tickets), action))

    def _post(self, event: Event | None) -> None:
        self._handled_at = self.now
        self.run.handle(event, self.now)
        self.run.outputs.clear()
        actions, self.run.actions[:] = self.run.actions[:], []
        for action in actions:
            self._perform(action)

    def _call(self, name: str, then: Callable[[], None], requests: int = 1) -> None:
        """Through the product's limiter and then the server's."""

        def arrive() -> None:
            self.throttled += self._buckets[name].first_free(self.now) > self.now
            wait = self._buckets[name].take(self.now) - self.now
            self._later(
                wait, then if requests == 1 else lambda: self._call(name, then, requests - 1)
            )

        latency = self._random.uniform(0.5, 1.5) * REQUEST_S
        self._later(self._limiters[name].reserve(self.now) + latency, arrive)

    def _perform(self, action: model.Action) -> None:
        match action:
            case model.Connect(number, instance):
                if instance.status is Status.RUNNING and not self.boxes[number].is_dialled:
                    self.boxes[number].is_dialled = True
                    self._call("ssh", lambda: self._log_in(self.boxes[number]))
            case model.Send(number, message):
                agent = self.boxes[number].agent
                assert agent
                self._later(_LINK_S, lambda: agent.obey(message))
            case model.Search():
                self._search()
            case model.Create(number):
                self._call("create", lambda: self._create(self.run.fleet.machines[number]))
            case model.List():
                pages = max(1, math.ceil(len(self._listed()) / _PAGE))
                self._call("list", self._list, pages)
            case model.Destroy(ids):
                self._call("destroy" if len(ids) == 1 else "bulk", lambda: self._destroy(ids))
            case model.Notice(text):
                self.notices.append(text)

    def search(self, query: dict[str, Any]) -> list[dict[str, Any]]:
        rows = fleet_market.search(self.hosts, query)
        self._pages, self.rows = self._pages + 1, self.rows + len(rows)
        return rows

    def _search(self) -> None:
        self._pages = 0
        offers = OfferSearch(cast(VastApi, self), _SETTINGS, _PLATFORM).offers()
        offers = apply_history(offers, self.history, IMAGE, self.now)
        self._call("search", lambda: self._post(model.Searched(offers)), self._pages)

    def _create(self, machine: Machine) -> None:
        host = next(host for host in self.hosts if str(host.row["id"]) == machine.offer.id)
        box = self.boxes[machine.number] = Box(host, machine, self.now)
        self._post(model.Created(machine.number, self._instance(box)))

    def _instance(self, box: Box) -> Instance:
        booted = {"": Status.RUNNING, "error": Status.FAILED, "silent": Status.STARTING}
        is_booted = self.now >= box.created + box.host.boot_s
        status = booted[box.host.fault] if is_booted else Status.STARTING
        return Instance(box.machine.name, box.machine.label, status)

    def _listed(self) -> list[Box]:
        return [box for box in self.boxes.values() if box.destroyed > self.now]

    def _list(self) -> None:
        self._post(model.Listed([self._instance(box) for box in self._listed()]))

    def _destroy(self, ids: tuple[str, ...]) -> None:
        for box in self.boxes.values():
            if box.machine.name in ids:
                box.destroyed = min(box.destroyed, self.now + DESTROY_S)
        self._post(model.DestroyAnswered(ids))

    def _log_in(self, box: Box) -> None:
        def say(said: list[Record]) -> None:
            if box.machine.is_wanted:
                box.ready = self.now if isinstance(said[0], Ready) else box.ready
                self._later(_LINK_S, lambda: self._post(model.Received(box.machine.number, said)))

        def start() -> None:
            box.agent = Agent(self.suite, lambda: self.now, self._later, say)

        wait = max(0.0, box.created + box.host.boot_s + LOGIN_S - self.now)
        self._later(wait + self._random.uniform(0, _LOGIN_RETRY_S), start)
