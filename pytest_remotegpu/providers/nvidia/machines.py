"""The instance types that the settings name. NVIDIA's tasks API lists no types or prices."""

from __future__ import annotations

import re

from ...errors import UsageError
from ...settings import Settings
from ..api import refuse_missing
from ..gpus import Flavor
from . import INSTANCE_TYPE

NEEDS_INSTANCE_TYPE = (
    "the kind of machine: --remote-gpu-instance-type=GPU.H100_1x. "
    "`ngc cf gpu ls` shows the account's"
)
# Such as GPU.H100_1x, or OCI.GPU.A100_80GB_8x.
_NAMES_ITS_GPU = re.compile(r"(?:.*\.)?GPU\.(.+)_([1-9][0-9]?)x")


def instance_types(settings: Settings) -> list[str]:
    return list(dict.fromkeys((settings[INSTANCE_TYPE] or "").replace(",", " ").split()))


def flavors(settings: Settings) -> list[Flavor]:
    names = instance_types(settings)
    refuse_missing("nvidia", {NEEDS_INSTANCE_TYPE: names})
    return [flavor(name, settings) for name in names]


def flavor(name: str, settings: Settings) -> Flavor:
    if found := _NAMES_ITS_GPU.fullmatch(name):
        return Flavor(name, found[1], settings.rate or 0.0, int(found[2]))
    if len(settings.type) != 1:
        raise UsageError(
            f"The instance type {name!r:.80} does not tell its GPU. "
            "Set `type` to NVIDIA's name for it, such as L40."
        )
    return Flavor(name, settings.type[0], settings.rate or 0.0, settings.count)


def placement(settings: Settings) -> dict[str, object]:
    """The fields that `filter` adds to a task's GPU specification."""
    fields: dict[str, object] = {}
    for line in settings.filter:
        name, _, value = (part.strip() for part in line.partition("="))
        if name.lower() == "backend" and value:
            fields["backend"] = value
        elif name.lower() == "clusters" and (clusters := value.replace(",", " ").split()):
            fields["clusters"] = clusters
        else:
            raise UsageError(
                f"Provider nvidia has no filter {line!r:.80}. "
                "It takes backend=NAME and clusters=NAME,NAME."
            )
    return fields
