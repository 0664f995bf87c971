"""Container images: the tables of default images, and what an image needs of its host.

An image fixes the Python, the CUDA toolkit and perhaps the torch, and these fix which drivers and
GPUs will do. `project/workload.py` picks an image from a provider's table, and `platform_for`
turns that image, or the user's own, into conditions on hosts.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..errors import UsageError
from ..settings import Settings
from .base import Workload
from .cuda import CudaNeeds, TorchBuild

# What registries say of an image that no host will be able to pull.
BAD_IMAGE = re.compile(
    "manifest unknown|InvalidImageName|pull access denied|repository does not exist"
    "|image.*not found",
    re.IGNORECASE,
)
DEFAULT_PYTHON = "3.12"
# Estimated downloads: an image that is in no table, a project's ordinary packages, and a GPU
# framework with its CUDA libraries.
_UNKNOWN_IMAGE_GB = 8.0
_PACKAGES_GB = 2.0
_FRAMEWORK_GB = 4.0


@dataclass(frozen=True)
class Image:
    name: str
    # The version of its CUDA toolkit.
    cuda: float | None
    python: str = DEFAULT_PYTHON
    torch: TorchBuild | None = None
    # Compressed.
    gb: float = _UNKNOWN_IMAGE_GB
    # It has nvcc, but leaves CUDA's libraries for torch to bring.
    is_slim: bool = False

    @property
    def needs(self) -> CudaNeeds:
        """The driver must know the toolkit, even where torch would run on an older one.

        With an older driver, the container gets the toolkit's forward-compatibility libcuda,
        which GeForce GPUs refuse with error 804.
        """
        toolkit = CudaNeeds.of_toolkit(self.cuda)
        return self.torch.needs.together_with(toolkit) if self.torch else toolkit


@dataclass(frozen=True)
class Images:
    """A provider's default images. Of those that suit a project, the earliest is taken."""

    table: tuple[Image, ...]

    def with_torch(self, pythons: Sequence[str]) -> list[Image]:
        """Those that have torch for one of these Pythons, or for any if there are none."""
        return [image for image in self._by_python(pythons or [DEFAULT_PYTHON]) if image.torch]

    def without_torch(self, cuda: float | None, pythons: Sequence[str], may_be_slim: bool) -> Image:
        """For packages that are built for `cuda`. A missing Python is installed on the machine."""
        return next(
            image
            for image in self._by_python([*pythons, DEFAULT_PYTHON])
            if not image.torch
            and ((image.cuda or 0) >= 13) == ((cuda or 0) >= 13)
            and (may_be_slim or not image.is_slim)
        )

    def _by_python(self, pythons: Sequence[str]) -> Iterator[Image]:
        return (image for python in pythons for image in self.table if image.python == python)

    def image_for(self, settings: Settings, workload: Workload) -> Image:
        if name := settings.image or workload.image:
            if len(name) > 1024 or re.search(r"\s", name):
                raise UsageError(f"`image` is not the name of an image: {name[:80]!r}")
            return next((image for image in self.table if image.name == name), None) or _read(name)
        if workload.wants_torch and (workload.cuda or 0) < 13:
            return self.with_torch(())[0]
        return self.without_torch(workload.cuda, (), may_be_slim=False)


# Vast's slim PyTorch images, from configs/pytorch.json of vast-ai/base-image as of the tags' date:
# torch, the CUDA that it is built for, the image's toolkit, and the last Python from 3.10 on.
# Those that the most hosts can run come first.
_VAST_TORCH = (
    ("2.10.0", 12.8, 12.9, 14),
    ("2.11.0", 12.8, 12.9, 14),
    ("2.9.1", 12.8, 12.9, 14),
    ("2.8.0", 12.8, 12.9, 13),
    ("2.7.1", 12.8, 12.9, 13),
    ("2.10.0", 13.0, 13.2, 14),
    ("2.13.0", 13.0, 13.2, 14),
    ("2.12.1", 13.0, 13.2, 14),
    ("2.11.0", 13.0, 13.2, 14),
    ("2.9.1", 13.0, 13.2, 14),
    ("2.13.0", 12.6, 12.9, 14),
    ("2.12.1", 12.6, 12.9, 14),
)
# The same with the whole toolkit and cuDNN.
_VAST_WHOLE_TORCH = (
    ("2.10.0", 12.8, "12.8.1", 14),
    ("2.11.0", 12.8, "12.8.1", 14),
    ("2.9.1", 12.8, "12.8.1", 14),
    ("2.8.0", 12.8, "12.8.1", 13),
    ("2.7.1", 12.8, "12.8.1", 13),
    ("2.10.0", 13.0, "13.0.3", 14),
    ("2.13.0", 13.0, "13.0.3", 14),
    ("2.12.1", 13.0, "13.0.3", 14),
    ("2.11.0", 13.0, "13.0.3", 14),
    ("2.9.1", 13.0, "13.0.3", 14),
    ("2.13.0", 12.6, "12.6.3", 14),
    ("2.12.1", 12.6, "12.6.3", 14),
)
# Its images without torch, from configs/base-image.json: the tag, the toolkit, and the size in GB.
# Each exists for Python 3.10 to 3.14.
_VAST_BASES = (
    ("cuda-12.9-mini-py3{}-2026-08-21", 12.9, 3.6),
    ("cuda-12.8.1-cudnn-devel-ubuntu24.04-py3{}-2026-09-07", 12.8, 8.4),
    ("cuda-13.0.3-cudnn-devel-ubuntu24.04-py3{}-2026-09-07", 13.0, 8.4),
)
# The largest PyTorch image of each kind, by that repository's ADR 0021.
_VAST_TORCH_GB = 6.1
_VAST_WHOLE_TORCH_GB = 12.2


def _vast_images() -> Iterator[Image]:
    for version, cuda, toolkit, last in _VAST_TORCH:
        for minor in range(10, last + 1):
            tag = f"{version}-cu{cuda * 10:.0f}-cuda-{toolkit}-mini-py3{minor}-2026-08-21"
            torch = TorchBuild(version, cuda)
            yield Image(f"vastai/pytorch:{tag}", toolkit, f"3.{minor}", torch, _VAST_TORCH_GB, True)
    for version, cuda, release, last in _VAST_WHOLE_TORCH:
        for minor in range(10, last + 1):
            name = f"vastai/pytorch:{version}-cuda-{release}-py3{minor}-24.04-2026-08-21"
            yield Image(name, cuda, f"3.{minor}", TorchBuild(version, cuda), _VAST_WHOLE_TORCH_GB)
    for tag, toolkit, gb in _VAST_BASES:
        for minor in range(10, 15):
            name = f"vastai/base-image:{tag.format(minor)}"
            yield Image(name, toolkit, f"3.{minor}", None, gb, "mini" in tag)


# Each has git, g++ and nvcc.
VAST_IMAGES = Images(tuple(_vast_images()))
# Each has g++ and nvcc. NVIDIA's have no Python, so the start script installs Ubuntu's.
PUBLIC_IMAGES = Images(
    (
        Image(
            "pytorch/pytorch:2.10.0-cuda12.8-cudnn9-devel", 12.8, torch=TorchBuild("2.10.0", 12.8)
        ),
        Image("nvidia/cuda:12.8.1-cudnn-devel-ubuntu24.04", 12.8),
        Image("nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04", 13.0),
    )
)


@dataclass(frozen=True)
class Platform:
    """An image, with what it and the project's packages need of a host."""

    image: Image
    needs: CudaNeeds
    # The image and the packages, estimated.
    download_gb: float


def platform_for(images: Images, settings: Settings, workload: Workload) -> Platform:
    image = images.image_for(settings, workload)
    # Packages that bring their own CUDA libraries run on GPUs that the image's do not know.
    brings_cuda = workload.torch or (workload.cuda or 0) > (image.cuda or 0)
    needs = CudaNeeds(image.cuda) if brings_cuda else image.needs
    if workload.torch:
        needs = workload.torch.needs.together_with(needs)
    if workload.cuda:
        # Other frameworks compile for the GPU that they find, so none is too new for them.
        needs = needs.together_with(replace(CudaNeeds.of_toolkit(workload.cuda), newest_gpu=None))
    has_framework = (image.torch or settings.image) and not workload.torch
    return Platform(image, needs, image.gb + _PACKAGES_GB + (0 if has_framework else _FRAMEWORK_GB))


def cuda_versions(text: str) -> list[float]:
    """Those that are spelt as `cu128`, `cuda12.8`, `cuda-12.8` or `cuda:12.8`."""
    found = re.findall(r"cu(1\d)(\d)\b", text) + re.findall(r"cuda[-:]?(1\d)\.(\d)", text)
    return [float(f"{major}.{minor}") for major, minor in found]


def _read(name: str) -> Image:
    """What an image's name tells: `2.9.1-cu126-cuda-12.9` has torch for 12.6, and nvcc 12.9."""
    versions = cuda_versions(name)
    release = re.search(r"torch\D?(2\.\d+(\.\d+)?)", name)
    torch = TorchBuild(release[1], min(versions)) if release and versions else None
    return Image(name, max(versions, default=None), torch=torch)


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
