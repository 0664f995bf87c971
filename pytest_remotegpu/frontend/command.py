"""`remotegpu exec`: the command's output goes to stdout, and our own lines to stderr."""

from __future__ import annotations

import dataclasses
import os
import sys
from pathlib import Path

from ..core import records
from ..core.model import Notice
from ..core.outputs import Delivered, Output, TestDone
from ..core.shards.plan import PlannedFile
from ..core.verdict import INTERRUPTED, OK, TESTS_FAILED
from ..errors import INCOMPLETE, USAGE, RemoteGpuError, UsageError
from ..job.arguments import Arguments
from ..job.request import Request
from ..protocol.spec import COMMAND, EXIT_CODE
from ..results.model import variant_of
from ..settings import load_settings
from ..text import Masker
from .console.terminal import Console
from .run.record import RunRecord
from .run.remote_run import RemoteRun
from .run.startup import dry_run, make_job, report_refusal


def run_command(
    options: object, command: tuple[str, ...], rootdir: Path, inipath: Path | None
) -> int:
    """`options` is an argparse namespace with our settings. Returns the exit code."""
    arguments = Arguments([], [], [], command=command)
    request = Request(arguments, Path.cwd(), rootdir, inipath, {COMMAND: PlannedFile(1, 1)})
    mask = Masker()
    report = getattr(options, "remote_gpu_report", None) or os.environ.get("REMOTE_GPU_REPORT")
    try:
        settings = load_settings(options, os.environ, rootdir)
        if settings.dry_run:
            report = None
            dry_run(make_job(request, settings, (), mask), mask)
            return OK
    except RemoteGpuError as error:
        report_refusal(error.exit_code, mask(str(error)), report, rootdir)
        print(f"ERROR: {mask(str(error))}", file=sys.stderr)
        return error.exit_code

    console = Console(mask)
    console.verbose = True
    run = RemoteRun(settings, console, RunRecord(rootdir, console.safe))
    try:
        outcome = run.outcome(_follow(run, request), run.record.has_failures)
        if code := not (run.ended and run.ended.stop) and _highest_code(run.record):
            outcome = dataclasses.replace(outcome, stop_code=code)
        return run.finish(outcome)
    finally:
        run.close()
        run.signals.restore()


def _follow(run: RemoteRun, request: Request) -> int:
    """Returns the exit code that pytest would give, if the command were a test."""
    console, record = run.console, run.record
    try:
        stop = run.start(request).stop
        if stop and stop.exit_code == USAGE:
            raise UsageError(stop.cause)
        ended = run.follow(lambda output: _show(output, record, console))
    except KeyboardInterrupt:
        return INTERRUPTED
    except RemoteGpuError as error:
        record.problems.append(console.safe(str(error)))
        console.plain(f"ERROR: {error}")
        return error.exit_code
    finally:
        run.stop()
    record.conclude(ended)
    failures = [entry for entry in record.entries if entry["outcome"] != "passed"]
    for entry in failures:
        console.alert(f"{variant_of(entry)} {entry['message']}".strip())
    if record.is_incomplete and ended.details:
        console.plain(ended.details)
    if ended.artifacts:
        console.show(Notice(f"artifacts are in {ended.artifacts_folder}"))
    return TESTS_FAILED if failures else OK if record.entries else INCOMPLETE


def _show(output: Output, record: RunRecord, console: Console) -> None:
    match output:
        case TestDone():
            record.test(output)
        case Delivered(origin, records.Output(text)):
            lines = text.splitlines(True)
            prefix = f"[{origin.variant}] " if origin.variant else ""
            try:
                sys.stdout.writelines(prefix + line for line in lines)
                sys.stdout.flush()
            except OSError:
                console.lose_terminal()
        case Delivered(_, records.Note(text)):
            console.show(Notice(text, warning=True))
        case Delivered(origin, extra):
            record.extra(origin, extra)


def _highest_code(record: RunRecord) -> int:
    """The command's exit code, or its highest in the entries of a matrix."""
    codes = (int(entry.get("numbers", {}).get(EXIT_CODE, 0)) for entry in record.entries)
    return min(max(codes, default=0), 255)
