"""The cases. A subclass names its provider, and supplies a `backend` fixture."""

from __future__ import annotations

import argparse
import contextlib
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import pytest

from .. import cli
from ..core.fleet.labels import Label, parse_label
from ..core.model import Instance
from ..engine.reap import destroy_confirmed, find_machines
from ..errors import KeyRefused, OfferTaken, ProviderError, RentingRefused
from ..providers import Launch, Provider, load_provider
from ..settings import load_settings
from .backend import Backend
from .sample import EVERY_OUTCOME, Sample, waiting_suite

_MAY_NOT_APPLY = ("lost_create", "paged_list", "foreign_machines_untouched")
# Stands for the `label` setting, which a listing must return unchanged.
_LABEL_TEXT = "Nightly run, 50% | it's $(id)"


class ProviderContract:
    provider_name: ClassVar[str]
    # By the case's name without `test_`: why it cannot apply. It is then skipped with that reason.
    not_applicable: ClassVar[Mapping[str, str]] = {}
    # Options for the run that is killed, under which its machine must end within `patience`.
    options_when_killed: ClassVar[tuple[str, ...]] = ("--remote-gpu-lease=10s",)
    # Seconds to wait for any one thing.
    patience: ClassVar[float] = 180.0

    def __init_subclass__(cls) -> None:
        for case, reason in cls.not_applicable.items():
            if case not in _MAY_NOT_APPLY:
                raise TypeError(f"`not_applicable` takes {', '.join(_MAY_NOT_APPLY)}; not {case}")
            if not reason.strip():
                raise TypeError(f"`not_applicable` gives no reason for {case}")

    @pytest.fixture(autouse=True)
    def _skip_if_not_applicable(self, request: pytest.FixtureRequest) -> None:
        if reason := self.not_applicable.get(request.node.originalname.removeprefix("test_")):
            pytest.skip(f"does not apply to {self.provider_name}: {reason}")

    @pytest.fixture
    def provider(
        self, backend: Backend, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
    ) -> Iterator[Provider]:
        """Loaded as a run loads it. This process and its children are aimed at the backend."""
        variables = {
            "XDG_STATE_HOME": str(tmp_path / "state"),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            "REMOTE_GPU_PROVIDER": self.provider_name,
            "REMOTE_GPU_POLL": "0.5",
            "REMOTE_GPU_LABEL": f"contract {uuid.uuid4().hex}",
            **backend.env(),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)  # Away from any project's own settings.
        provider = load_provider(load_settings(argparse.Namespace(), os.environ, None))
        self._run = uuid.uuid4().hex[:12]
        yield provider
        with contextlib.suppress(ProviderError):
            if backend.billing():
                destroy_confirmed(provider, self._own(provider))

    def _own(self, provider: Provider) -> list[Instance]:
        """The machines that this case has launched."""
        return [
            each
            for each in provider.instances()
            if (label := parse_label(each.label))
            and (label.run == self._run or label.text == provider.settings.label)
        ]

    def _wait(self, condition: Callable[[], object], failure: str) -> None:
        deadline, pause = time.monotonic() + self.patience, 0.05
        while not condition():
            assert time.monotonic() < deadline, failure
            time.sleep(pause := min(2 * pause, 1.0))

    def _label(self, provider: Provider, attempt: int, expires_in: int = 3600) -> str:
        return str(Label(self._run, attempt, int(provider.now()) + expires_in, _LABEL_TEXT))

    def launch_request(self, provider: Provider, label: str) -> Launch:
        """The request for a machine that the case only lists and destroys."""
        until = provider.now() + 600
        if provider.traits.links[0] == "logs":
            return Launch(label, until, until, loader="import time; time.sleep(600)")
        return Launch(label, until, until, public_key="ssh-ed25519 AAAA")

    def _launch(self, provider: Provider, backend: Backend, *labels: str) -> list[Instance]:
        backend.hold_boot()
        provider.check_access()
        offers = list({offer.host: offer for offer in reversed(provider.offers())}.values())[::-1]
        assert len(offers) >= len(labels), "the backend must offer two machines, on distinct hosts"
        launched = [
            provider.launch(offer, self.launch_request(provider, label))
            for offer, label in zip(offers, labels, strict=False)
        ]
        self._wait(
            lambda: self._listed(provider) >= {each.id for each in launched},
            "a launched machine is not listed with its label",
        )
        return launched

    def _listed(self, provider: Provider) -> set[str]:
        return {each.id for each in self._own(provider)}

    def _assert_left(self, provider: Provider, backend: Backend, *left: Instance) -> None:
        ids = {each.id for each in left}
        self._wait(lambda: self._listed(provider) == ids, f"the listing should hold {ids or None}")
        # The backend does not see a launch on a machine that exists anyway, such as an SSH host.
        expected = len(left) if provider.traits.outlives_controller else 0
        self._wait(lambda: len(backend.billing()) == expected, f"{expected} should be billing")

    def test_launch(self, provider: Provider, backend: Backend) -> None:
        """Each launch makes one machine, listed under its id and its exact label."""
        labels = [self._label(provider, attempt) for attempt in range(2)]
        launched = self._launch(provider, backend, *labels)
        assert [each.label for each in launched] == labels
        assert sorted((each.label, each.id) for each in self._own(provider)) == [
            (each.label, each.id) for each in launched
        ]
        assert launched[1].id in {each.id for each in provider.instances(labels[1:])}
        self._assert_left(provider, backend, *launched)

    def test_repeated_destroy(self, provider: Provider, backend: Backend) -> None:
        """A destroy ends only the machines that it names, and may be repeated."""
        labels = [self._label(provider, attempt) for attempt in range(2)]
        first, second = self._launch(provider, backend, *labels)
        provider.destroy([])
        for _ in range(2):
            provider.destroy([first.id])
            self._assert_left(provider, backend, second)
        for _ in range(2):
            provider.destroy([first.id, second.id])
            self._assert_left(provider, backend)

    def test_lost_create(self, provider: Provider, backend: Backend) -> None:
        """A create whose answer is lost is not repeated, and its label finds the machine."""
        label = self._label(provider, 0)
        backend.hold_boot()
        provider.check_access()
        offer = provider.offers()[0]
        backend.lose_next_create()
        with pytest.raises(ProviderError) as raised:
            provider.launch(offer, self.launch_request(provider, label))
        assert not isinstance(raised.value, (OfferTaken, RentingRefused, KeyRefused))
        self._wait(
            lambda: label in {each.label for each in provider.instances([label])},
            "the machine is not found by its label",
        )
        found = self._own(provider)
        assert (len(found), len(backend.billing())) == (1, 1), "the request was repeated"
        provider.destroy([found[0].id])
        self._assert_left(provider, backend)

    def test_paged_list(self, provider: Provider, backend: Backend) -> None:
        """A machine is listed with more than a page of others on either side of it."""
        backend.add_foreign(backend.page_size + 1)
        (machine,) = self._launch(provider, backend, self._label(provider, 0))
        backend.add_foreign(backend.page_size + 1)
        for labels in (None, [machine.label]):
            assert [each.id for each in provider.instances(labels)].count(machine.id) == 1

    def test_foreign_machines_untouched(self, provider: Provider, backend: Backend) -> None:
        """`reap` ends our expired machines and `reap --all` all of ours, but never another's."""
        backend.add_foreign(3)
        foreign = len(backend.foreign())
        assert foreign >= 3
        labels = self._label(provider, 0, expires_in=-5), self._label(provider, 1)
        _, live = self._launch(provider, backend, *labels)
        runs = {found.label.run for found in find_machines(provider)}
        assert runs == {self._run}, "the account has machines of other runs, which this would end"
        for options, left in (([], [live]), (["--all"], [])):
            assert cli.main(["reap", *options]) == 0
            # A provider may go on listing its own launch, to tell the run what ended it.
            self._assert_left(load_provider(provider.settings), backend, *left)
        assert len(backend.foreign()) == foreign

    def test_controller_killed(self, provider: Provider, backend: Backend, tmp_path: Path) -> None:
        """After `kill -9` in the middle of a test, the machine ends itself."""
        gate, one_way = tmp_path / "gate", provider.traits.links[0] == "logs"
        seconds = self.patience / 2 if one_way else 2 * self.patience
        sample = Sample(tmp_path / "contract", waiting_suite(gate, seconds))
        with sample.pytest("--remote-gpu", *self.options_when_killed) as run:
            self._wait(lambda: "PASSED" in sample.output or run.poll() is not None, "no test ran")
            assert run.poll() is None, sample.output
            assert backend.billing(), "the backend does not see the running machine"
            run.kill()
        if one_way:
            gate.touch()  # A one-way machine does not notice the kill, and finishes its tests.
        self._wait(lambda: not backend.billing(), "the machine has outlived its controller")

    def test_matches_plain_pytest(
        self, provider: Provider, backend: Backend, tmp_path: Path
    ) -> None:
        """Outcomes, messages and the exit code equal plain pytest's, and no machine is left."""
        sample = Sample(tmp_path / "contract", EVERY_OUTCOME)
        with sample.pytest() as run:
            plain = run.wait(self.patience), sample.results()
        assert (plain[0], len(plain[1])) == (1, 9), sample.output
        with sample.pytest("--remote-gpu") as run:
            assert (run.wait(self.patience), sample.results()) == plain, sample.output
        if provider.traits.outlives_controller:
            assert not backend.billing(), sample.output
        self._wait(lambda: not backend.billing(), "the run has left something behind")
