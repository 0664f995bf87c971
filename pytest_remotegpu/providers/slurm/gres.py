"""The cluster's GPUs, as `sinfo` names them, and which of them fit the settings."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...errors import NoOffers
from ...settings import Settings
from ...text import abbreviate
from ...values import gpu_matches
from ..gpus import facts_of

SINFO = ("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%G")
_USUAL_VRAM_GB = 8
_GPU = re.compile(r"(?:^|,)gpu(?::([^:,()]+))?(?::no_consume)?:([0-9]{1,4})(?=[(,]|$)")


@dataclass(frozen=True)
class Node:
    """A node as a member of one partition."""

    name: str
    partition: str
    by_default: bool
    # By type, which is empty where the site gives none.
    gpus: dict[str, int]


def parse_nodes(lines: Iterable[str]) -> list[Node]:
    nodes = []
    for name, partition, gres in (line.split("|") for line in lines if line.count("|") == 2):
        gpus: Counter[str] = Counter()
        for kind, number in _GPU.findall(gres.strip()):
            gpus[kind] += int(number)
        nodes.append(Node(name, partition.rstrip("*"), partition.endswith("*"), gpus))
    return nodes


def gres_for(kind: str, count: int) -> str:
    return f"gpu:{kind}:{count}" if kind else f"gpu:{count}"


def describe(nodes: list[Node]) -> str:
    """Where the GPUs are, for a message."""
    most: dict[str, dict[str, int]] = {}
    for node in nodes:
        for kind, number in node.gpus.items():
            kinds = most.setdefault(node.partition, {})
            kinds[kind] = max(number, kinds.get(kind, 0))
    places = [
        f"{partition} ({', '.join(f'{n} {kind}'.strip() for kind, n in kinds.items())})"
        for partition, kinds in most.items()
    ]
    return (
        f"GPUs per node, by partition: {abbreviate(places, 8)}" if places else "sinfo shows no GPU"
    )


def _conditions(settings: Settings) -> dict[str, Callable[[str], bool]]:
    """Tests of a GPU type's name, by setting. An unknown name fails `vram` and `capability`."""
    found: dict[str, Callable[[str], bool]] = {}
    if settings.type:
        found[f"type={','.join(settings.type)}"] = lambda kind: any(
            gpu_matches(wanted, kind) for wanted in settings.type
        )
    if settings.vram > _USUAL_VRAM_GB:
        found[f"vram={settings.vram:g}"] = lambda kind: facts(kind)[0] >= settings.vram
    if least := settings.capability:
        found[f"capability={least:g}"] = lambda kind: facts(kind)[1] >= least
    return found


def facts(kind: str) -> tuple[float, float]:
    """Memory and compute capability; 0 where the name does not tell."""
    return facts_of(kind) or facts_of(f"RTX {kind}") or (0.0, 0.0)


def _room(nodes: list[Node], settings: Settings) -> dict[str, int]:
    room: Counter[str] = Counter()
    for node in {node.name: node for node in nodes}.values():
        # The empty type sorts first: such a job takes whichever GPU is free.
        room[""] += sum(node.gpus.values()) // settings.count
        room.update({kind: n // settings.count for kind, n in node.gpus.items() if kind})
    conditions = _conditions(settings).values()
    fitting = [kind for kind in room if room[kind] and all(holds(kind) for holds in conditions)]
    return {kind: room[kind] for kind in sorted(fitting, key=lambda kind: facts(kind)[0])}


def room_for_jobs(nodes: list[Node], settings: Settings, partition: str | None) -> dict[str, int]:
    """By GPU type, least memory first: how many of our jobs the cluster could run at once."""
    if partition:
        room = _room([node for node in nodes if node.partition in partition.split(",")], settings)
    else:
        # Some sites choose the partition by what a job asks for.
        by_default = [node for node in nodes if node.by_default]
        room = _room(by_default, settings) or _room(nodes, settings)
    if not room:
        where = f" in partition {partition}" if partition else ""
        wanted = ", ".join([*_conditions(settings), f"count={settings.count}"])
        raise NoOffers(
            f"no node{where} is known to meet {wanted}. {describe(nodes)}. Change those settings "
            "or `partition`"
        )
    return room
