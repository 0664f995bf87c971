"""Container images: the defaults, and what an image's name tells."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..errors import UsageProblem
from ..settings import Settings
from .base import Workload


@dataclass(frozen=True)
class Images:
    """A provider's default for each kind of project."""

    torch: str
    cuda_12: str
    cuda_13: str

    def choose(self, settings: Settings, workload: Workload) -> str:
        if image := settings.image:
            if len(image) > 1024 or re.search(r"\s", image):
                raise UsageProblem(f"`image` is not the name of an image: {image[:80]!r}")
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


def image_cuda(image: str) -> float | None:
    """The CUDA version that an image's name gives away."""
    found = re.search(r"cu(1\d)(\d)\b", image) or re.search(r"cuda[-:]?(1\d)\.(\d)", image)
    return float(f"{found[1]}.{found[2]}") if found else None


def needed_cuda(image: str, workload: Workload) -> float | None:
    """The newest version that the image or the project's packages are built for."""
    return max(image_cuda(image) or 0, workload.cuda or 0) or None
