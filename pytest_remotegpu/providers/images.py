"""Container images: the defaults, and what an image's name tells."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..errors import UsageError
from ..settings import Settings
from .base import Workload

# What registries say of an image that no host will be able to pull.
BAD_IMAGE = re.compile(
    "manifest unknown|InvalidImageName|pull access denied|repository does not exist"
    "|image.*not found",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Images:
    """A provider's default for each kind of project."""

    torch: str
    cuda_12: str
    cuda_13: str

    def choose(self, settings: Settings, workload: Workload) -> str:
        if image := settings.image:
            if len(image) > 1024 or re.search(r"\s", image):
                raise UsageError(f"`image` is not the name of an image: {image[:80]!r}")
            return image
        if (workload.cuda or 0) >= 13:
            return self.cuda_13
        return self.torch if workload.wants_torch else self.cuda_12


# Each has g++ and nvcc. NVIDIA's have no Python, so the start script installs it.
PUBLIC_IMAGES = Images(
    "pytorch/pytorch:2.10.0-cuda12.8-cudnn9-devel",
    "nvidia/cuda:12.8.1-cudnn-devel-ubuntu24.04",
    "nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04",
)


@dataclass(frozen=True)
class ImageLogin:
    user: str
    token: str = field(repr=False)
    registry: str


# A host passes these to `docker login`, so each must stay one argument, and be no option.
_WORD = r"""(?!-)[^\s'"`\\]+"""
_LOGINS = (
    rf"(?P<user>{_WORD}?):(?P<token>{_WORD})",
    rf"-u\s+(?P<user>{_WORD})\s+-p\s+(?P<token>{_WORD})(?:\s+(?P<registry>{_WORD}))?",
)


def image_login(settings: Settings) -> ImageLogin | None:
    """From `USER:TOKEN`, or from the arguments of `docker login`."""
    if not settings.image_login:
        return None
    origin = settings.origins["image-login"]
    if not settings.image:
        raise UsageError(f"{origin} is set, but the default image is public. Set `image` too.")
    for pattern in _LOGINS:
        if found := re.fullmatch(pattern, settings.image_login.strip()):
            registry = found.groupdict().get("registry") or registry_of(settings.image)
            return ImageLogin(found["user"], found["token"], registry)
    raise UsageError(
        f"{origin} must be USER:TOKEN, or `-u USER -p TOKEN REGISTRY`, with no space, quote or "
        "backslash in any of them."
    )


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    return first if slash and re.search(r"[.:]|^localhost$", first) else "docker.io"


def image_cuda(image: str) -> float | None:
    """The CUDA version that an image's name gives away."""
    found = re.search(r"cu(1\d)(\d)\b", image) or re.search(r"cuda[-:]?(1\d)\.(\d)", image)
    return float(f"{found[1]}.{found[2]}") if found else None


def needed_cuda(image: str, workload: Workload) -> float | None:
    """The newest version that the image or the project's packages are built for."""
    return max(image_cuda(image) or 0, workload.cuda or 0) or None
