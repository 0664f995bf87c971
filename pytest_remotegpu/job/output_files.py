"""The files that the arguments name for a plugin to write, which must come back from the machines.

For the options in `KNOWN_OPTIONS`, each process writes a part of its own, and the parts are merged
on this side. Any other option is left as it is, so it takes one worker to complete its file.
"""

from __future__ import annotations

import enum
import fnmatch
import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..project.git import git
from ..state.durations import Cache

# Where pytest's cache has, by path, the `modified_at` of each file that a run has brought back.
WRITTEN_KEY = "remotegpu/output-files"


class Format(enum.Enum):
    BENCHMARKS = enum.auto()
    CUCUMBER = enum.auto()
    HASHES = enum.auto()
    LOG = enum.auto()
    ALLURE = enum.auto()
    IMAGES = enum.auto()
    UNKNOWN = enum.auto()

    @property
    def is_folder(self) -> bool:
        return self in (Format.ALLURE, Format.IMAGES)

    @property
    def survives_crash(self) -> bool:
        """Whether it is written as the tests run, rather than at the end of the session."""
        return self.is_folder or self is Format.LOG


KNOWN_OPTIONS = {
    "--benchmark-json": Format.BENCHMARKS,
    "--cucumberjson": Format.CUCUMBER,
    "--cucumber-json": Format.CUCUMBER,
    "--mpl-generate-hash-library": Format.HASHES,
    "--log-file": Format.LOG,
    "--alluredir": Format.ALLURE,
    "--mpl-generate-path": Format.IMAGES,
}
# A file's path with the suffix of data, and not a pattern, a URL, a node id or a setting.
_DATA_FILE = re.compile(r"(?i)[^-*?=:\0][^*?=:\0]*\.(jsonl?|ndjson|xml|[ct]sv|txt|log|md|html|tap)")
_SAYS_OUTPUT = re.compile(r"report|output|\bout(file)?\b|results?\b|\b(save|dump|export|write)")
# pytest's own, and those of plugins that work on this side.
_NEVER = re.compile(r"--(ignore|deselect|doctest|debug|config-file|cov|css|md-report|remote-gpu)\b")


@dataclass(frozen=True)
class OutputFile:
    option: str
    # As the option has it, and as it is on this side.
    value: str
    path: Path
    format: Format
    # From before any plugin here could write to it. None if there was no file.
    modified_at: int | None = None
    # What the plugin would do with the folder or file that is there already.
    cleans: bool = False
    appends: bool = False

    @property
    def is_unknown(self) -> bool:
        return self.format is Format.UNKNOWN


def modified_at(path: Path) -> int | None:
    return path.lstat().st_mtime_ns if os.path.lexists(path) else None


def is_tracked(path: Path) -> bool:
    return bool(git(path.parent, "--literal-pathspecs", "ls-files", "--", path.name))


def take_known(args: list[str], keys: Sequence[str], here: Path, rootdir: Path) -> list[OutputFile]:
    """Takes them out of `args`, or a plugin here would overwrite their files with empty ones.

    `keys` are the config's for the log file, as options. It has none if logging is switched off.
    """
    given: dict[Format, tuple[str, str]] = {}
    appends = False
    kept, remaining = [f"--log-file={os.devnull}"] if keys else [], iter([*keys, *args])
    for arg in remaining:
        option, equals, value = arg.partition("=")
        if arg == "--":
            kept += [arg, *remaining]
        elif option in KNOWN_OPTIONS:
            given[KNOWN_OPTIONS[option]] = option, value if equals else next(remaining, "")
        elif option == "--log-file-mode":
            appends = (value if equals else next(remaining, "")) == "a"
        else:
            kept.append(arg)
    args[:] = kept
    found = []
    for kind, (option, value) in given.items():
        name = os.path.expanduser(os.path.expandvars(value)) if kind is Format.CUCUMBER else value
        path = Path(os.path.abspath((rootdir if kind is Format.HASHES else here) / name))
        if value and not path.is_relative_to("/dev"):
            cleans = kind is Format.ALLURE and "--clean-alluredir" in args
            found.append(
                OutputFile(option, value, path, kind, None, cleans, appends and kind is Format.LOG)
            )
    return found


def possible_outputs(
    args: Iterable[str], paths: Collection[str], unknown: Collection[str], here: Path
) -> list[OutputFile]:
    """The options whose values look like data files. pytest here takes `paths` for test paths."""
    found: dict[Path, OutputFile] = {}
    options = [*itertools.takewhile(lambda arg: arg != "--", args), ""]
    for arg, following in itertools.pairwise(options):
        option, equals, value = arg.partition("=")
        value = value if equals else following
        is_flag = not equals and following in paths and arg not in unknown
        is_possible = option.startswith("--") and not (is_flag or _NEVER.match(option))
        if is_possible and _DATA_FILE.fullmatch(value):
            path = Path(os.path.abspath(here / value))
            found[path] = OutputFile(option, value, path, Format.UNKNOWN, modified_at(path))
    return list(found.values())


def _is_artifact(path: Path, patterns: Iterable[str], here: Path) -> bool:
    name = Path(os.path.relpath(path, here))
    return any(
        fnmatch.fnmatchcase(each.as_posix(), os.path.normpath(spelling))
        for pattern in patterns
        for spelling in (pattern, pattern.replace("**/", ""))
        for each in (name, *name.parents)
    )


class OutputPlan:
    """Which of the possible outputs are outputs, and what follows from that."""

    def __init__(
        self,
        possible: Iterable[OutputFile],
        artifacts: Sequence[str],
        here: Path,
        cache: Cache | None,
    ) -> None:
        stored = cache.get(WRITTEN_KEY, {}) if cache else {}
        written = stored if isinstance(stored, dict) else {}
        self.files: list[OutputFile] = []
        # What earlier runs have left. The machines don't need it, and it is no uncommitted work.
        self.leftovers: list[Path] = []
        for file in possible:
            is_ours = file.modified_at in (None, written.get(str(file.path)))
            is_sure = is_ours or not file.is_unknown
            if file.is_unknown and _is_artifact(file.path, artifacts, here):
                continue
            is_source = here.is_relative_to(file.path) or is_tracked(file.path)
            if is_sure or (_SAYS_OUTPUT.search(file.option) and not is_source):
                self.files.append(file)
            if is_sure and not is_source:
                self.leftovers.append(file.path)
        self.notices = [
            f"{file.option} seems to write {file.value}, so one worker runs all tests and brings "
            "it back. For more workers, and a copy from each machine, name it in `artifacts`."
            for file in self.files
            if file.is_unknown
        ]
        self.needs_one_worker = bool(self.notices)
        # Where only the machine has pytest-html, its page must come without a folder of assets.
        has_page = any(file.option == "--html" for file in self.files)
        self.overrides: dict[str, object] = {"self_contained_html": True} if has_page else {}

    def for_machines(self, root: Path, here: Path) -> list[str]:
        """The job's `output_files`."""

        def place(file: OutputFile) -> str:
            is_moved = os.path.isabs(file.value) and file.path.resolve().is_relative_to(root)
            return os.path.relpath(file.path.resolve(), here) if is_moved else file.value

        return [place(file) if file.is_unknown else file.option for file in self.files]
