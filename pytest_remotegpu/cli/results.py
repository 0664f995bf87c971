"""The commands about finished runs: compare, merge, report and rerun."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import INCOMPLETE, UsageError
from ..paths import write_whole
from ..registry import all_settings
from ..text import abbreviate, count, one_line
from .commands import add_command

if TYPE_CHECKING:
    from ..results.model import Report
    from ..results.tables import Table
    from .commands import Commands

_EITHER = "a run report or JUnit file"
_ALL = "list every row, however many"


def add_commands(commands: Commands) -> None:
    report = add_command(commands, "report", "summarise a finished run", _report, json=True)
    report.add_argument("report", type=Path, nargs="?", help=f"{_EITHER}; by default the last run")
    report.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")
    report.add_argument("--all", action="store_true", help=_ALL)

    text = "list what changed between two runs; exit 1 for new failures"
    compare = add_command(commands, "compare", text, _compare, json=True)
    compare.add_argument("before", type=Path, help=f"the baseline: {_EITHER}")
    compare.add_argument("after", type=Path, help=_EITHER)
    compare.add_argument("--all", action="store_true", help=_ALL)

    merge = add_command(commands, "merge", "join JUnit files into one", _merge)
    merge.add_argument("files", type=Path, nargs="+", help="JUnit files, or folders of them")
    merge.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default stdout")

    text = "run a saved job again, on the same GPU model and image"
    rerun = add_command(commands, "rerun", text, _rerun, *all_settings())
    rerun.add_argument("saved", type=Path, metavar="report", help="a run report")
    rerun.add_argument("--failed", action="store_true", help="only what failed or did not run")
    rerun.add_argument("--yes", action="store_true", help="trust a report that was made elsewhere")
    rerun.add_argument("--junitxml", "--junit-xml", metavar="FILE", help="as in pytest")


def _print_tables(tables: Iterable[Table], everything: bool) -> None:
    from ..results.terminal import MOST_ROWS, as_text

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    text = as_text(tables, width, None if everything else MOST_ROWS)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _write(path: Path, data: bytes) -> None:
    """Whole or not at all, since it may replace one of the inputs."""
    try:
        write_whole(path, data)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def _last_report() -> Path:
    for folder in (Path.cwd(), *Path.cwd().parents):
        if os.path.isfile(path := folder / ".pytest_cache/v/remotegpu/report"):
            return path
    raise UsageError("No run has left a report in .pytest_cache here. Name a report.")


def _report(options: argparse.Namespace) -> int:
    from ..results.page import as_page
    from ..results.reading import read_results
    from ..results.summary import summarise, summary_tables

    path = options.report or _last_report()
    report = read_results(path)
    if options.html:
        if os.path.exists(options.html) and options.html.samefile(path):
            raise UsageError(f"The page would replace the report {path}. Name another file.")
        _write(options.html, as_page(report).encode())
        print(f"Wrote {options.html}", file=sys.stderr)
    if options.json:
        print(json.dumps(summarise(report), indent=2))
    elif not options.html:
        _print_tables(summary_tables(report), options.all)
    return 0


def _verdict(after: Report, changes: dict[str, Any]) -> tuple[int, str]:
    from ..results.model import FAILING, did_not_run

    tests, own_code = after["tests"], after.get("exit_code")
    if changes["new_failures"]:
        return 1, f"{count(len(changes['new_failures']), 'new failure')}."
    if changes["unexcused"]:
        return 1, f"{count(len(changes['unexcused']), 'error')} outside any test."
    if not tests:
        return INCOMPLETE, "No new failures, but the later run has no tests."
    failed = any(each["outcome"] in FAILING for each in tests)
    cut_short = after.get("problems") or (after.get("stopped_early") and own_code != 0)
    if cut_short or any(map(did_not_run, tests)) or own_code not in (None, 0, 1):
        return INCOMPLETE, "No new failures, but the later run is incomplete."
    if after.get("failed_otherwise") or (own_code and not failed):
        return 1, "No new failures, but something other than a test failed the later run."
    return 0, "No new failures."


def _compare(options: argparse.Namespace) -> int:
    from ..results.comparison import Comparison
    from ..results.reading import read_results
    from ..results.tables import make_table, regression_tables

    before, after = read_results(options.before), read_results(options.after)
    comparison = Comparison(before, by_nodeid="version" in before and "version" in after)
    changes = {"baseline": str(options.before), **comparison.changes(after)}
    code, verdict = _verdict(after, changes)
    if options.json:
        print(json.dumps({"version": 1, "exit_code": code, **changes}, indent=2))
    else:
        _print_tables([*regression_tables(changes), make_table(verdict)], options.all)
    return code


def _junit_files(named: Iterable[Path], output: Path | None) -> list[Path]:
    files: dict[str, Path] = {}
    for path in named:
        found = [path]
        if os.path.isdir(path):
            own = output and output.resolve()
            found = [each for each in sorted(path.rglob("*.xml")) if each.resolve() != own]
        if not found:
            raise UsageError(f"The folder {path} has no .xml files.")
        for each in found:
            files.setdefault(os.path.realpath(each), each)
    return list(files.values())


def _merge(options: argparse.Namespace) -> int:
    from xml.etree import ElementTree

    from ..results.junit import entries_of, merge, parse_junit, repeated
    from ..results.reading import is_xml, read_document

    roots = []
    for path in _junit_files(options.files, options.output):
        if not is_xml(text := read_document(path)):
            raise UsageError(f"{path} is not JUnit XML, such as pytest's --junitxml writes.")
        roots.append(parse_junit(text, path))
    merged = merge(roots)
    data = ElementTree.tostring(merged, encoding="utf-8", xml_declaration=True) + b"\n"
    if options.output:
        _write(options.output, data)
    else:
        sys.stdout.buffer.write(data)
    totals = ", ".join(f"{name}={merged.get(name)}" for name in ("tests", "failures", "errors"))
    print(f"Merged {count(len(roots), 'file')}: {totals}", file=sys.stderr)
    if twice := [one_line(name) for name in repeated(entries_of(merged))]:
        print(
            f"These have several results, all of which are kept: {abbreviate(twice)}",
            file=sys.stderr,
        )
    return 0


def _rerun(options: argparse.Namespace) -> int:
    from .rerun import rerun

    return rerun(options)
