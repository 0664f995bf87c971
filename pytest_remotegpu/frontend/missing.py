"""Turns "No module named x" on a machine into the line that mends it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from ..text import count

_MISSING = re.compile(r"No module named '(\w{1,80})'")
# Modules whose distribution has another name.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cuda": "cuda-python",
    "cupy": "cupy-cuda12x",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "jax": "jax[cuda12]",
    "pynvml": "nvidia-ml-py",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "warp": "warp-lang",
    "xdist": "pytest-xdist",
    "yaml": "pyyaml",
}


class MissingModules:
    def __init__(self, folder: Path, extras: Mapping[str, Sequence[str]]) -> None:
        """`extras` has the names of the distributions in each extra of the project in `folder`."""
        self._folder = folder
        self._extras = extras
        self._errors: Counter[str] = Counter()

    def is_repeat(self, text: str) -> bool:
        """Take note of an error, and say whether it has the same cause as an earlier one."""
        found = _MISSING.search(text)
        if found:
            self._errors[found[1]] += 1
        return bool(found and self._errors[found[1]] > 1)

    def advice(self) -> Iterator[str]:
        packages = []
        for module, errors in self._errors.items():
            lacks = f"The machines have no module {module} ({count(errors, 'error')})."
            distribution = _DISTRIBUTIONS.get(module, canonicalize_name(module))
            extra = next((e for e, names in self._extras.items() if distribution in names), None)
            if home := self._folder_of(module):
                yield f'{lacks} It is your own: add pythonpath = ["{home}"] to pytest\'s config.'
            elif extra:
                yield f'{lacks} Your extra {extra} has it: add extras = ["{extra}"].'
            else:
                yield lacks
                packages.append(f'"{distribution}"')
        if packages:
            yield f"Check the names, then add to [tool.remotegpu]: with = [{', '.join(packages)}]"

    def _folder_of(self, module: str) -> str | None:
        for home in (".", "src"):
            path = self._folder / home / module
            if path.with_suffix(".py").is_file() or any(path.glob("*.py")):
                return home
        return None
