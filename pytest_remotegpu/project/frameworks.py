"""Which GPU frameworks a project uses, and what those need of a machine."""

from __future__ import annotations

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.version import Version

_FRAMEWORKS = {
    "torch": "torch|torchvision|torchaudio|lightning|pytorch-lightning|timm|xformers|accelerate",
    "jax": r"jax|jaxlib|jax-cuda\d+-plugin|flax|equinox|optax",
    "cupy": r"cupy(-cuda\d+x)?",
    "warp": "warp-lang",
    "numba": "numba|numba-cuda",
}
# Released together. For each: its major version, and how far its minor one is ahead of torch's.
TORCH_FAMILY = {"torch": (2, 0), "torchaudio": (2, 0), "torchvision": (0, 15)}


def frameworks_in(requirements: Sequence[Requirement]) -> list[str]:
    return [
        framework
        for framework, pattern in _FRAMEWORKS.items()
        if any(re.fullmatch(pattern, requirement.name) for requirement in requirements)
    ]


def asks_for_cuda_13(requirements: Sequence[Requirement]) -> bool:
    words = (word for each in requirements for word in (each.name, *each.extras))
    return any(re.search(r"cu(da)?13", word) for word in words)


def torch_conflict(requirements: Sequence[Requirement], torch: str) -> Requirement | None:
    """A requirement that this torch, or its torchvision or torchaudio, does not meet."""
    unmet = (
        each
        for each in requirements
        if each.name in TORCH_FAMILY
        and not each.specifier.contains(_released_with(each.name, Version(torch)))
    )
    return next(unmet, None)


def _released_with(name: str, torch: Version) -> str:
    major, offset = TORCH_FAMILY[name]
    return f"{major}.{torch.minor + offset}.{torch.micro}{f'+{torch.local}' if torch.local else ''}"


def cuda_builds(
    frameworks: Sequence[str], declared: Sequence[Requirement], major: int
) -> list[str]:
    """What to add so that each framework runs on the GPU; plain `jax` would use the CPU."""
    has = " ".join(f"{each.name}[{','.join(each.extras)}]" for each in declared)
    builds = {
        "jax": (r"jax\[[^]]*cuda|jax-cuda", f"jax[cuda{major}]"),
        "cupy": ("cupy", f"cupy-cuda{major}x"),
        "numba": (r"numba-cuda\[[^]]*cu", f"numba-cuda[cu{major}]"),
        "warp": ("warp-lang", "warp-lang"),
    }
    return [
        build
        for framework, (mark, build) in builds.items()
        if framework in frameworks and not re.search(mark, has)
    ]
