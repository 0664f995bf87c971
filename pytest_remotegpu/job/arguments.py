"""Which of pytest's arguments stay here, which go to the machines, and in what form."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import values
from ..errors import UsageError
from ..protocol.spec import StandIns
from ..settings import Settings, read_text
from .output_files import OutputFile

# Beside the settings, the options that only this side acts on, and whether each takes a value. A
# machine may lack their plugins. Others go to the machines, where the agent overrides what it must.
LOCAL_OPTIONS = {
    "--remote-gpu": False,
    **dict.fromkeys(("--junitxml", "--junit-xml", "--max-warnings"), True),
    **dict.fromkeys(("--cov-report", "--cov-fail-under"), True),
    "--maxprocesses": True,
    **dict.fromkeys(("--html", "--report-log", "--json-report-file"), True),
    **dict.fromkeys(("--self-contained-html", "--json-report", "--instafail"), False),
}


@dataclass(frozen=True)
class Arguments:
    # For the machines, which read the project's `addopts` themselves.
    forwarded: list[str]
    # Options that nothing here knows, from anywhere.
    unknown: list[str]
    # Paths and node ids, and the values of unknown options, which cannot be told from them.
    positional: list[str]
    # The value of `-n`, and whether it was typed rather than found in the project's `addopts`.
    numprocesses: str | None = None
    numprocesses_typed: bool = False
    # pytest-xdist's `--dist`.
    dist: str = ""
    # What `remotegpu exec` runs in place of the tests.
    command: tuple[str, ...] = ()
    # For the plugins that run on this side only.
    stand_ins: StandIns | None = None
    # Some of these may yet turn out to be inputs.
    output_files: tuple[OutputFile, ...] = ()


def expand_files(args: Sequence[str], depth: int = 0) -> Iterator[str]:
    for arg in args:
        if arg.startswith("@") and os.path.isfile(arg[1:]):
            if depth == 10:
                raise UsageError(f"{arg} is nested in 10 other argument files. Flatten them.")
            lines = [line.strip() for line in read_text(Path(arg[1:])).split("\n")]
            yield from expand_files(list(filter(None, lines)), depth + 1)
        else:
            yield arg


def with_workers(settings: Settings, arguments: Arguments) -> Settings:
    origin = settings.origins.get("workers", "")
    outranked = origin.startswith("--") or (origin and not arguments.numprocesses_typed)
    if arguments.numprocesses is None or outranked:
        return settings
    try:
        workers = 1 if arguments.numprocesses == "0" else values.workers(arguments.numprocesses)
    except ValueError as error:
        raise UsageError(f"Bad value for -n, which means `workers` here: {error}.") from None
    # A typed `-n` is an option, and so outranks the profiles of a matrix too.
    typed = {"workers": "-n"} if arguments.numprocesses_typed else {}
    return replace(settings, workers=workers, origins={**settings.origins, **typed})


def relocate(args: Sequence[str], positional: Sequence[str], root: Path, here: Path) -> list[str]:
    """Make the paths in `args` hold on a machine that has only `root`."""
    relocated = []
    for arg in args:
        option, equals, value = arg.partition("=") if arg.startswith("-") else ("", "", arg)
        name, separator, rest = value.partition("::")
        path = Path(os.path.realpath(here / name)) if name and len(name) < 4096 else root
        if os.path.isabs(name) and path.is_relative_to(root):
            arg = f"{option}{equals}{relative(path, here)}{separator}{rest}"
        elif arg in positional and os.path.exists(path) and not path.is_relative_to(root):
            raise UsageError(
                f"{name} is outside {root}, which is all that the machines get. Change `root`; "
                "or, if it is an option's value, join them with `=`."
            )
        elif os.sep != "/" and os.sep in name and os.path.exists(path):
            arg = f"{option}{equals}{name.replace(os.sep, '/')}{separator}{rest}"
        relocated.append(arg)
    return relocated


def relative(path: Path, start: Path) -> str:
    """With forward slashes. On Windows, a path on another drive stays whole."""
    is_near = path.drive.lower() in ("", start.drive.lower())
    return Path(os.path.relpath(path, start) if is_near else path).as_posix()
