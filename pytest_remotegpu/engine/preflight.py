"""The last checks before renting: the key, the credit, and what earlier runs have left."""

from __future__ import annotations

from collections.abc import Callable

from ..core.model import Notice
from ..errors import KeyRefused, ProviderError, RemoteGpuError
from ..providers.base import Provider, retrying
from ..text import count, dollars
from .reap import end_machines, find_machines, reap_command


def preflight(provider: Provider, show: Callable[[Notice], None]) -> float:
    """Returns the dollars that the run may spend."""
    budget = provider.settings.budget
    credit, known_cautions = None, provider.cautions
    try:
        credit = provider.check_access()
    except KeyRefused:
        raise
    except ProviderError as error:
        show(Notice(f"The {provider.name} account could not be checked: {error}.", warning=True))
    for caution in provider.cautions:
        if caution not in known_cautions:
            show(Notice(caution, warning=True))
    if provider.traits.outlives_controller or provider.traits.keeps:
        # A run must be able to list what it rents, so a failure here ends it.
        _sweep(provider, show)
    if credit is not None and credit <= 0:
        raise RemoteGpuError(f"the {provider.name} account has no credit. Add some, and run again")
    if credit is not None and credit < budget:
        text = f"The account has {dollars(credit)} of credit, so that is this run's budget."
        show(Notice(text, warning=True))
        return credit
    return budget


def _sweep(provider: Provider, show: Callable[[Notice], None]) -> None:
    machines = retrying(provider.settings.poll)(find_machines, provider)
    abandoned = [found for found in machines if found.abandoned]
    if not abandoned:
        return
    left = end_machines(provider, abandoned)
    if gone := len(abandoned) - len(left):
        show(Notice(f"Destroyed {count(gone, 'machine')} that an earlier run had left.", True))
    if left:
        ids = ", ".join(each.id for each in left)
        text = f"Still billing from an earlier run: {ids}. Run `{reap_command(provider)}`."
        show(Notice(text, warning=True))
