"""Dataclasses and named tuples as JSON objects, and back, checked against their annotations.

A field that has its default is left out, and a key that is no field is ignored. So a field with
a default can be added to a stored class. Renaming one, or changing a default, changes the format.
A field that may be of several types is a pair of the type's name and the value.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import json
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_Reader = Callable[[Any], Any]
_NO_DEFAULT = dataclasses.MISSING


@functools.cache
def _defaults(kind: type) -> dict[str, object] | None:
    """By field. None if `kind` is neither a dataclass nor a named tuple."""
    if dataclasses.is_dataclass(kind):
        return {each.name: each.default for each in dataclasses.fields(kind)}
    names, defaults = getattr(kind, "_fields", None), getattr(kind, "_field_defaults", {})
    return names and {name: defaults.get(name, _NO_DEFAULT) for name in names}


def _alternatives(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return [each for each in typing.get_args(hint) if each is not types.NoneType] * is_union


@functools.cache
def _of_several_types(kind: type) -> list[str]:
    hints = typing.get_type_hints(kind)
    return [name for name, hint in hints.items() if len(_alternatives(hint)) > 1]


def to_data(value: object) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    kind = typing.cast(type, type(value))
    if (defaults := _defaults(kind)) is not None:
        named = _of_several_types(kind)
        return {
            name: [type(each).__name__, to_data(each)] if name in named else to_data(each)
            for name, default in defaults.items()
            if (each := getattr(value, name)) != default
        }
    if isinstance(value, dict):
        # JSON's keys are text. The empty one stands for None.
        return {to_data(key) or "": to_data(each) for key, each in value.items()}
    return list(map(to_data, value)) if isinstance(value, tuple | list | frozenset) else str(value)


def from_data(kind: type[T], data: object) -> T:
    """Raises ValueError if `data` is not of that kind."""
    try:
        return typing.cast(T, _reader(typing.cast(Any, kind))(data))
    except (TypeError, AttributeError, LookupError, RecursionError) as error:
        raise ValueError(f"not a {kind.__name__}: {error}") from None


def _checked(data: T, *kinds: type) -> T:
    if not isinstance(data, kinds):
        raise TypeError(f"{data!r:.40} is not of type {kinds[0].__name__}")
    return data


@functools.cache
def _field_readers(kind: type) -> dict[str, _Reader]:
    return {name: _reader(hint) for name, hint in typing.get_type_hints(kind).items()}


@functools.cache
def _reader(hint: Any) -> _Reader:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if len(kinds := _alternatives(hint)) > 1:
        by_name = {kind.__name__: _reader(kind) for kind in kinds}
        return lambda data: by_name[data[0]](data[1])
    if kinds:
        only = _reader(kinds[0])
        return lambda data: None if data is None else only(data)
    if origin is typing.Literal:
        return lambda data: args[args.index(data)]
    if origin is dict:
        blank, each = None if typing.get_args(args[0]) else "", _reader(args[1])
        key = _reader(args[0])
        return lambda data: {key(name or blank): each(value) for name, value in data.items()}
    if origin is tuple and ... not in args:
        parts = list(map(_reader, args))
        return lambda data: tuple(r(x) for r, x in zip(parts, _checked(data, list), strict=True))
    if origin:
        each = _reader(args[0])
        return lambda data: origin(map(each, _checked(data, list)))
    if _defaults(hint) is not None:
        return functools.partial(_read_fields, hint)
    if hint is Path:
        return Path
    if isinstance(hint, enum.EnumMeta):
        return hint.__getitem__
    kinds = [float, int] if hint is float else [hint]
    return lambda data: _checked(data, *kinds)


def _read_fields(kind: type, data: dict[str, Any]) -> Any:
    readers = _field_readers(kind)
    return kind(**{name: readers[name](each) for name, each in data.items() if name in readers})


def versioned_text(value: object, version: int) -> str:
    return json.dumps({"version": version, **to_data(value)}) + "\n"


def read_versioned(path: Path, kind: type[T], version: int) -> T | None:
    """None if the file is missing, damaged or of another version."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and data.get("version") == version:
            return from_data(kind, data)
    return None
