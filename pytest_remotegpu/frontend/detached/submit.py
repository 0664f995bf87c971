"""Starts the background process of a detached run, and shows its output until it has a machine."""

from __future__ import annotations

import codecs
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from ...engine.signals import Signals
from ...errors import INCOMPLETE, RemoteGpuError, UsageError
from ...processes import WITHOUT_TERMINAL
from ...settings import Settings
from ...state.detached import RunFolder, new_folder
from ..config.arguments import Launched, debugger_option, started_as_module
from ..console.terminal import PREFIX

_POLL_S = 0.05
# `-c` puts the current folder on the path, where the project could shadow our modules.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    f"from {__package__}.background import main; sys.exit(main())"
)
_SUBMITTED = """\
{prefix}Run {id} goes on in the background. Its tests have no result yet.
    remotegpu attach {id}    shows it, and gives its exit code
    remotegpu cancel {id}    ends it
{prefix}This computer must stay awake and online until the run is over."""


def _refuse_what_cannot_detach(config: pytest.Config, settings: Settings) -> None:
    origin = settings.origins["detach"]
    if os.environ.get("GITHUB_ACTIONS") or (os.environ.get("CI") and " under " in origin):
        raise UsageError(
            f"{origin} would let this CI job pass before any test has run. "
            "Leave it out, or set REMOTE_GPU_DETACH=off."
        )
    if debugger_option(config):
        raise UsageError(f"A detached run has no terminal for the debugger. Leave out {origin}.")
    if not all(isinstance(each, str | Launched) for each in config.invocation_params.plugins or ()):
        raise UsageError(
            f"A detached run cannot take the plugin objects of pytest.main(). Leave out {origin}."
        )


def _start(config: pytest.Config, folder: RunFolder) -> subprocess.Popen[bytes]:
    plugins = config.invocation_params.plugins or ()
    orders = {
        "run": folder.id,
        "args": list(map(str, config.invocation_params.args)),
        "plugins": [each for each in plugins if isinstance(each, str)],
        "launched": [dataclasses.asdict(each) for each in plugins if isinstance(each, Launched)],
        "as_module": started_as_module(),
    }
    with folder.output.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", _START],
            cwd=config.invocation_params.dir,
            env={
                **os.environ,
                "COLUMNS": str(shutil.get_terminal_size().columns),
                "PYTHONIOENCODING": "utf-8",
            },
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            **WITHOUT_TERMINAL,
        )
    assert process.stdin
    with process.stdin as orders_pipe:
        orders_pipe.write(json.dumps(orders).encode())
    return process


def _show_output(process: subprocess.Popen[bytes], folder: RunFolder) -> int | None:
    """Returns the exit code, or None as soon as the run can be left alone."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    with folder.output.open("rb") as output:
        shown = "\n"
        while True:
            code = process.poll()
            is_submitted = folder.is_submitted() and not folder.is_cancelled()
            if text := decode(output.read()):
                print(shown := text, end="", flush=True)
            if is_submitted:
                print(end="" if shown.endswith("\n") else "\n")
                return None
            if code is not None:
                return code
            time.sleep(_POLL_S)


def submit(config: pytest.Config, settings: Settings) -> int:
    """A run that ends before it has a machine is shown whole, and its exit code returned."""
    _refuse_what_cannot_detach(config, settings)
    folder, signals = new_folder(), Signals()
    signals.on_signal = lambda name: folder.cancel()
    signals.install()
    try:
        code = _show_output(_start(config, folder), folder)
    except OSError as error:
        folder.cancel()
        raise RemoteGpuError(f"the run could not be detached: {error}") from None
    finally:
        signals.restore()
    if code is None:
        print(_SUBMITTED.format(prefix=PREFIX, id=folder.id))
        return 0
    if not folder.is_submitted():
        folder.delete()
    if code < 0:
        print(f"{PREFIX}The background process was killed. See `remotegpu ps`.", file=sys.stderr)
    return INCOMPLETE if code < 0 else code
