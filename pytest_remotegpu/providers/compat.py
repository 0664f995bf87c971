"""Keeps providers that were written against the first release working.

That contract had a member for each trait, such as `rents` or `most_machines`, and `routes` and
`tunnel` in place of `connect`. This module maps the two contracts onto each other:

- Each old member exists on `Provider`, and answers from `traits` or `connect`.
- If a provider overrides an old trait, its `traits` become a view that asks the old members. It
  asks on every access, because they may be properties that call the provider's API.
- If it overrides `routes` or `tunnel`, it gets a `connect` that calls them.

The old members are hidden from the type checker, so that our own code cannot use them.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from ..errors import ProviderError
from .traits import MachineTraits, Tenancy

# These are fields of `MachineTraits` now, under the same names.
_FIELDS = (
    *("links", "reconnects", "worker_per_gpu", "keeps", "takes_image_login", "mirrors_journal"),
    *("typical_boot", "image_torch", "variables_room", "loader_room", "priced", "most_machines"),
    *("usual_machines", "when_released", "login_patience"),
)


class _OldTrait:
    """An old member's default. `read` takes the declared traits, and the provider or its class."""

    def __init__(self, name: str, read: Callable[[MachineTraits, Any], object]) -> None:
        self._name, self._read = name, read

    def __get__(self, provider: Any, owner: Any) -> object:
        if provider is not None and self._name in vars(provider):
            return vars(provider)[self._name]
        holder = owner if provider is None else provider
        return self._read(_declared(holder.traits), holder)

    def __set__(self, provider: Any, value: object) -> None:
        vars(provider)[self._name] = value
        adapt_provider(provider)


def _declared(traits: MachineTraits) -> MachineTraits:
    """A view's own fields are those that were declared."""
    return MachineTraits(
        **{each.name: vars(traits)[each.name] for each in dataclasses.fields(traits)}
    )


def _field(name: str) -> Callable[[MachineTraits, Any], object]:
    return lambda traits, _: getattr(traits, name)


def _login_patience(traits: MachineTraits, provider: Any) -> object:
    is_default = traits.login_patience is None and hasattr(provider, "settings")
    return provider.settings.lease if is_default else traits.login_patience


_OLD_TRAITS: dict[str, Callable[[MachineTraits, Any], object]] = {
    **{name: _field(name) for name in _FIELDS},
    "rents": _field("billed"),
    "in_place": _field("in_place"),
    "reuses_machines": lambda traits, _: traits.tenancy is Tenancy.REUSED,
    "needs_sweeping": lambda traits, p: p.rents or traits.tenancy is Tenancy.SCHEDULED,
    "login_patience": _login_patience,
    "log_interval": lambda traits, p: (
        lambda machines: traits.log_interval(machines, p.settings.poll)
    ),
}


def _overrides(provider: object, name: str) -> bool:
    default = inspect.getattr_static(type(provider), name)
    return name in vars(provider) or not isinstance(default, _OldTrait)


def _tenancy(provider: Any) -> Tenancy:
    if provider.rents:
        return Tenancy.REUSED if provider.reuses_machines else Tenancy.RENTED
    if provider.in_place:
        return Tenancy.LOCAL
    return Tenancy.SCHEDULED if provider.needs_sweeping else Tenancy.OWNED


class _View(MachineTraits):
    """The traits of a provider that overrides old members."""

    def __getattribute__(self, name: str) -> Any:
        provider = object.__getattribute__(self, "__dict__").get("provider")
        if provider is not None:
            if name in _FIELDS:
                return getattr(provider, name)
            if name == "tenancy":
                return _tenancy(provider)
            if name == "log_interval":
                return lambda machines, poll: provider.log_interval(machines)
            if name == "images" and _overrides(provider, "image_torch"):
                return None  # It has an image of its own.
        return object.__getattribute__(self, name)


def adapt_provider(provider: Any) -> None:
    if any(_overrides(provider, name) for name in _OLD_TRAITS):
        view = _View(**vars(_declared(provider.traits)))
        vars(view)["provider"] = provider
        provider.traits = view


def _connect_through_old_members(provider: Any, instance: Any, source: str, key: Any) -> Any:
    if "http" in provider.traits.links:
        return [provider.tunnel(instance)]
    return provider.routes(instance, source, key)


def _routes(provider: Any, instance: Any, source: str, key: Any) -> list[Any]:
    found = (vars(base).get("connect") for base in type(provider).__mro__)
    connect = next(each for each in found if each and each is not _connect_through_old_members)
    return list(connect(provider, instance, source, key))


def _tunnel(provider: Any, instance: Any) -> Any:
    if "http" not in provider.traits.links:
        raise ProviderError(f"{provider.name} has no HTTP link")
    return _routes(provider, instance, "", None)[0]


def adapt_class(subclass: Any) -> None:
    """Of `connect` and its two predecessors, the one that is defined last counts."""
    names = {"connect", "routes", "tunnel"}
    if "connect" not in next(filter(None, (names & set(vars(c)) for c in subclass.__mro__))):
        subclass.connect = _connect_through_old_members


def add_old_members(base: Any) -> None:
    for name, read in _OLD_TRAITS.items():
        setattr(base, name, _OldTrait(name, read))
    base.routes, base.tunnel = _routes, _tunnel
