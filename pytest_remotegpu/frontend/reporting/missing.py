"""Names the setting that mends what tests missed on a machine, such as a module or a file."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from ...core import cuda_libraries
from ...core.fleet.failures import DISK_IS_FULL, MORE_DISK
from ...errors import UsageError
from ...job.arguments import relative
from ...job.job import Job
from ...project.metadata import names_in
from ...project.selection import Selection
from ...text import abbreviate, count

_MISSING_MODULE = re.compile(r"No module named '([\w.]{1,200})'")
_MISSING_FILE = re.compile(
    r"not found|No such file|FileNotFound|not exist|cannot (find|open)|missing", re.I
)
_PATH = re.compile(r"""['"]([^'"\n]{1,300})['"]|([^\s'"():,]{1,300})""")
# pytest marks the lines of an exception's message with an `E`.
_MESSAGE_LINE = re.compile(r"^E +(.*)", re.MULTILINE)
_LONGEST_MESSAGE = 2000
_MOST_MESSAGES = 1000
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


def _module_at(folder: Path, module: str) -> Path | None:
    path = folder.joinpath(*module.split("."))
    if os.path.isfile(path.with_suffix(".py")):
        return path.with_suffix(".py")
    return path if os.path.isdir(path) and any(path.glob("*.py")) else None


def _location_here(module: str) -> Path | None:
    """Where this Python would import a top-level module from. Nothing is imported."""
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(module):
            places = [*(spec.submodule_search_locations or ()), spec.origin or ""]
            return next((Path(place).absolute() for place in places if os.path.exists(place)), None)
    return None


class Missing:
    """Reads the text of failures and skips, which come from a machine and are only matched."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._modules: Counter[str] = Counter()
        self._messages: dict[str, None] = {}

    def note(self, text: str) -> None:
        """Takes a traceback, or the reason for a skip."""
        if len(self._messages) < _MOST_MESSAGES:
            message = "\n".join(_MESSAGE_LINE.findall(text)) or text[-_LONGEST_MESSAGE:]
            self._messages[message[:_LONGEST_MESSAGE]] = None

    def is_repeat(self, text: str) -> bool:
        """Notes an error, and says whether an earlier one lacked the same module."""
        self.note(text)
        found = _MISSING_MODULE.search(text)
        if found:
            self._modules[found[1]] += 1
        return bool(found and self._modules[found[1]] > 1)

    def advice(self) -> Iterator[str]:
        job = self._job
        yield from self._about_modules()
        yield from self._about_files()
        names = (name for text in self._messages for name in job.unsent_variables.named_in(text))
        yield from job.unsent_variables.advice(names)
        if any(map(DISK_IS_FULL.search, self._messages)):
            yield f"A machine's disk is full. {MORE_DISK}"
        if any(map(cuda_libraries.ONE_IS_MISSING.search, self._messages)):
            yield cuda_libraries.REMEDY

    def _about_files(self) -> Iterator[str]:
        job, unsent = self._job, self._job.source.unsent
        if not unsent:
            return
        lines = (line for text in self._messages for line in text.split("\n"))
        words = {
            "".join(w) for line in filter(_MISSING_FILE.search, lines) for w in _PATH.findall(line)
        }
        # The machine's root has been replaced by ours in every text.
        paths = {Path(os.path.normpath(job.layout.here / word.rstrip("."))) for word in words}
        inside = (p for p in paths if p.is_relative_to(job.layout.root) and os.path.exists(p))
        if causes := sorted(set(filter(None, map(unsent.cause, inside)))):
            yield (
                f"The tests wanted what is here and was not sent: {abbreviate(causes)}. "
                f"To send it, {unsent.remedy(causes)}."
            )

    def _about_modules(self) -> Iterator[str]:
        installed = importlib.metadata.packages_distributions() if self._modules else {}
        packages, is_guess = [], False
        for module, errors in self._modules.items():
            lacks = f"The machines have no module {module} ({count(errors, 'error')})."
            top = module.partition(".")[0]
            known = [name for name in installed.get(top, ()) if _is_from_an_index(name)]
            package = _DISTRIBUTIONS.get(top) or canonicalize_name(known[0] if known else top)
            if remedy := self._for_own_module(module, bool(known)):
                yield f"{lacks} {remedy}"
            elif top == module and (part := self._part_with(package)):
                yield f"{lacks} {part}"
            elif top == module:
                yield lacks
                packages.append(package)
                is_guess = is_guess or not (known or top in _DISTRIBUTIONS)
            else:
                yield f"{lacks} Their {top} may be another version than yours: pin it in `with`."
        if packages:
            listed = ", ".join(f'"{package}"' for package in dict.fromkeys(packages))
            opening = "Check the names, then add" if is_guess else "Add"
            yield f"{opening} to [tool.remotegpu]: with = [{listed}]"

    def _part_with(self, package: str) -> str | None:
        selection = Selection(self._job.project)
        for part in selection.available():
            with contextlib.suppress(UsageError):
                if package.partition("[")[0] in names_in(selection.lines_of([part])):
                    return f'Your {part.kind} {part.name} has it: add extras = ["{part.name}"].'
        return None

    def _for_own_module(self, module: str, is_installed: bool) -> str | None:
        """The remedy for a module that is the user's own code, which no package can supply."""
        job, unsent = self._job, self._job.source.unsent
        homes = (job.project.folder, job.project.folder / "src")
        found = [(home, path) for home in homes if (path := _module_at(home, module))]
        if not is_installed and (location := _location_here(module.partition(".")[0])):
            found.append((location.parent, _module_at(location.parent, module) or location))
        if not found:
            return None
        home, path = found[0]
        if not path.is_relative_to(job.layout.root) or "site-packages" in path.parts:
            return (
                f"Here it comes from {path}, which is not from a package index. Put it inside "
                "`root`, or give `with` its URL."
            )
        if unsent and (cause := unsent.cause(path)):
            return f"{cause} is here and was not sent: {unsent.remedy([cause])}."
        if "." in module and _module_at(home, module) is None:
            return "If it is compiled or generated, `install` or `build` must make it."
        folder = relative(home, job.layout.rootdir)
        return f'It is your own: add pythonpath = ["{folder}"] to pytest\'s config.'


def _is_from_an_index(distribution: str) -> bool:
    """One that was installed from a folder or a URL may have a stranger's namesake on the index."""
    return not importlib.metadata.distribution(distribution).read_text("direct_url.json")
