"""Chooses a project's image, and works out which build of torch it will run.

An image that has the project's torch and Python is best. Failing that, the project installs its own
torch on a plain image, and that build decides which drivers and GPUs will do.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from packaging.requirements import Requirement

from ..providers.base import Provider, Workload
from ..providers.cuda import LAST_TORCH_FOR, NEWEST_KNOWN_TORCH, TorchBuild
from ..providers.gpus import facts_of
from ..providers.images import Image, cuda_versions
from ..settings import Settings
from .environments import Environment
from .frameworks import TORCH_FAMILY, asks_for_cuda_13, torch_conflict
from .locks import Locked, locked_cuda
from .metadata import parse_requirements
from .toolkit import ToolkitUse

_PIN_IN_A_COMMAND = re.compile(r"\btorch(?:vision|audio)?==[\w.+*]+")
# In a local version, in the URL of one of PyTorch's indexes, or as uv's `--torch-backend`.
_NAMED_BUILD = re.compile(r"(?:\+|whl/(?:nightly/)?|backend[= ])cu1\d\d\b", re.IGNORECASE)


class ImageChoice:
    def __init__(
        self,
        lines: Sequence[str],
        pythons: Sequence[str],
        settings: Settings,
        provider: Provider,
        toolkit: ToolkitUse,
    ) -> None:
        """`lines` are the project's requirements, with any options of pip's among them."""
        self._pythons, self._settings, self._toolkit = pythons, settings, toolkit
        self._images = None if settings.image else provider.traits.images
        commands = " ".join([settings.install or "", *settings.env])
        self._declared = list(parse_requirements([*lines, *_PIN_IN_A_COMMAND.findall(commands)]))
        named = _NAMED_BUILD.findall(" ".join([*lines, commands]))
        self._named_cuda = max(cuda_versions(" ".join(named)), default=None)
        self._cuda = 13.0 if asks_for_cuda_13(self._declared) else None

        self._torch_image = self._find_torch_image()
        usual = None if settings.image else provider.traits.image_torch
        has_usual = not (usual and torch_conflict(self._declared, usual))
        # Whether the image will lack a torch that the project can use.
        self.downloads_torch = not (self._torch_image if self._images else has_usual)
        # A machine that is reused may have been set up with the usual image, for another project.
        self.is_sure_of_torch = not self.downloads_torch and (has_usual or provider.traits.fresh)

    def _find_torch_image(self) -> Image | None:
        usable = [
            image
            for image in (self._images.with_torch(self._pythons) if self._images else ())
            if image.torch
            and not (image.is_slim and self._toolkit.links)
            and image.torch.cuda >= (self._cuda or 0)
            and not torch_conflict(self._declared, image.torch.full_version)
        ]
        return next(filter(self._suits_the_settings, usable), usable[0] if usable else None)

    def _suits_the_settings(self, image: Image) -> bool:
        settings, needs = self._settings, image.needs
        models = filter(None, map(facts_of, (*settings.type, *settings.matrix)))
        gpus = [capability for _, capability in models] or filter(None, [settings.capability])
        is_too_new = settings.cuda and int(needs.driver or 0) > settings.cuda
        return all(map(needs.runs_on, gpus)) and not is_too_new

    def workload(
        self, used: Sequence[str], environment: Environment | None, replacements: Sequence[str]
    ) -> Workload:
        """`used` are the project's frameworks. `replacements` take the place of CPU builds."""
        may_use_torch = "torch" in used or not used
        cuda, torch = self._cuda, None
        if replacements:
            torch = self._newest_torch(list(parse_requirements(replacements)), None)
        if environment:
            # It sees none of the image's packages.
            name, locked = environment.file.name, locked_cuda(environment.packages)
            what = (
                f"has packages for CUDA {locked:g}" if locked else "makes an environment of its own"
            )
            cuda, reason = locked or cuda, f"{name} {what}"
            torch = torch or _locked_torch(environment.packages)
        elif torch or (may_use_torch and self.downloads_torch):
            torch = torch or self._newest_torch(self._declared, self._named_cuda)
            reason = f"no default image has {self._describe_torch()}"
        else:
            uses = f"uses {' and '.join(used)}" if used else "names no framework"
            reason, image = f"the project {uses}", self._torch_image
            if may_use_torch:
                cuda = 13.0 if image and (image.cuda or 0) >= 13 else cuda
                return Workload(True, cuda, self._explain(reason), image.name if image else None)
        if torch:
            cuda = max(cuda or 0, float(int(torch.cuda)))
        # The agent can lend a compiler the headers in torch's packages only once those are there.
        compiles = self._toolkit.links or self._toolkit.builds_against_torch
        may_be_slim = bool(torch) and len(used) == 1 and not compiles
        base = self._images and self._images.without_torch(
            cuda or self._settings.cuda, self._pythons, may_be_slim
        )
        return Workload(False, cuda, self._explain(reason), base.name if base else None, torch)

    def _explain(self, reason: str) -> str:
        has_a_choice = self._images and any(image.is_slim for image in self._images.table)
        links = self._toolkit.links
        return f"{reason}, and {links}" if links and has_a_choice else reason

    def _newest_torch(
        self, requirements: Sequence[Requirement], cuda: float | None
    ) -> TorchBuild | None:
        """What pip will pick. `cuda` is that of the index that it is given, if not PyPI."""
        python = ".".join(self._pythons[0].split(".")[:2]) if self._pythons else ""
        newest = LAST_TORCH_FOR.get(python, NEWEST_KNOWN_TORCH)
        for minor in (*range(newest, -1, -1), *range(NEWEST_KNOWN_TORCH + 1, 60)):
            build = TorchBuild(f"2.{minor}", cuda) if cuda else TorchBuild.on_pypi(minor)
            releases = (TorchBuild(f"2.{minor}.{patch}", build.cuda) for patch in range(3))
            if any(not torch_conflict(requirements, each.full_version) for each in releases):
                return build
        return None

    def _describe_torch(self) -> str:
        pins = [
            str(each) for each in self._declared if each.name in TORCH_FAMILY and each.specifier
        ]
        python = f" for Python {self._pythons[0]}" if self._pythons else ""
        return f"{' and '.join(pins) or 'torch'}{python}{' on CUDA 13' if self._cuda else ''}"


def _locked_torch(packages: Sequence[Locked]) -> TorchBuild | None:
    """Of several, as for several Pythons, the one for the newest CUDA."""
    builds = []
    for package in packages:
        release = re.match(r"2\.(\d+)[.\d]*", package.version)
        if package.name == "torch" and release:
            named = cuda_versions(f"{package.version} {package.index}")
            cuda = named[0] if named else TorchBuild.on_pypi(int(release[1])).cuda
            builds.append(TorchBuild(release[0], cuda))
    return max(builds, key=lambda build: build.cuda, default=None)
