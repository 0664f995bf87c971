"""The contract suite's view of the service behind a provider."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping


class Backend(abc.ABC):
    """A simulator or a test account. It answers from its own records, not through the provider."""

    # The rows in one page of its listing.
    page_size = 25

    @abc.abstractmethod
    def env(self) -> Mapping[str, str]:
        """The variables that aim the provider at it, `REMOTE_GPU_*` settings among them."""

    @abc.abstractmethod
    def billing(self) -> Collection[object]:
        """One item for each machine that the provider launched and that is still there."""

    def add_foreign(self, count: int) -> None:
        """Put machines in the account that this tool did not rent."""
        raise NotImplementedError("write `add_foreign`, or declare the case in `not_applicable`")

    def foreign(self) -> Collection[object]:
        """One item for each of those that is still there."""
        raise NotImplementedError("write `foreign`, or declare the case in `not_applicable`")

    def lose_next_create(self) -> None:
        """The next request for a machine takes effect, and its answer never arrives."""
        raise NotImplementedError(
            "write `lose_next_create`, or declare the case in `not_applicable`"
        )

    def hold_boot(self) -> None:  # noqa: B027 (it only saves work)
        """Machines from now on need not start: the case only lists and destroys them."""
