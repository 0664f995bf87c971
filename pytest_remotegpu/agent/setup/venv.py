"""For a host that outlives the run: a layered virtual environment, and a temporary folder."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

from .changes import remove
from .shell import SetupError

_LONGEST_TEMP_FOLDER = 8
_PACKAGE_FOLDERS = (
    "import json, sys; print(json.dumps([p for p in sys.path if p.endswith('-packages')]))"
)


def short_temp_folder(home: str) -> str:
    """A private folder for `tmp_path`, whose path leaves room for a Unix socket's 108 bytes.

    The agent's folder is too deep for that, and holds only a link to it.
    """
    link = os.path.join(home, "tmp")
    if not os.path.isdir(link):
        usual = tempfile.gettempdir()
        is_short = len(usual) <= _LONGEST_TEMP_FOLDER or not os.access("/tmp", os.W_OK)
        with contextlib.suppress(FileNotFoundError):
            os.remove(link)
        os.symlink(tempfile.mkdtemp(prefix="", dir=usual if is_short else "/tmp"), link)
    return os.readlink(link)


def remove_home(home: str) -> None:
    """Removes the agent's folder, and the folder that `short_temp_folder` has made."""
    for folder in (os.path.realpath(os.path.join(home, "tmp")), home):
        with contextlib.suppress(OSError):
            remove(Path(folder))


def make_layered_venv(base_python: str, folder: str, ask: Callable[..., str]) -> str:
    """Return the Python of a new virtual environment on top of `base_python`'s packages."""
    python = os.path.join(folder, "bin", "python")
    if os.path.exists(python):
        return python  # A kept machine's.
    # `--system-site-packages` would miss the packages of a base that is itself an environment,
    # and Debian's Python has no ensurepip.
    ask(base_python, "-m", "venv", "--without-pip", folder)
    if not os.path.exists(python):
        text = f"{base_python} cannot make a virtual environment. Change the `python` setting."
        raise SetupError("python", text, True)
    own = json.loads(ask(python, "-c", _PACKAGE_FOLDERS))
    inherited = json.loads(ask(base_python, "-c", _PACKAGE_FOLDERS))
    with open(os.path.join(own[-1], "zz_host_packages.pth"), "w") as file:
        # An editable install's finder comes last, and so would lose to the host's own copy.
        file.write("import sys; sys.meta_path.sort(key=lambda f: 'editable' not in f.__module__)\n")
        file.writelines(f"import site; site.addsitedir({path!a})\n" for path in inherited)
    if not ask(python, "-m", "pip", "--version"):
        ask(python, "-m", "ensurepip")
    _wrap_scripts(base_python, python)
    return python


def _wrap_scripts(base_python: str, python: str) -> None:
    """Make the host environment's scripts, such as torchrun, see what is installed in ours."""
    scripts = os.path.dirname(base_python)
    if scripts in ("/usr/bin", "/bin"):
        return
    for script in glob.glob(os.path.join(glob.escape(scripts), "*")):
        wrapper = os.path.join(os.path.dirname(python), os.path.basename(script))
        if os.path.exists(wrapper) or not os.path.isfile(script) or not os.access(script, os.R_OK):
            continue
        with open(script, "rb") as file:
            if not file.readline(1000).startswith(b"#!" + os.fsencode(scripts) + b"/python"):
                continue
        with open(wrapper, "w") as text:
            text.write(f'#!/bin/sh\nexec {shlex.join([python, script])} "$@"\n')
        os.chmod(wrapper, 0o755)
