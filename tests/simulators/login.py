"""A user's SSH config, under which a test's server is one of their own hosts."""

import os
import shlex
import shutil

from tests.simulators.processes import write_script
from tests.simulators.sshd import make_key


def own_hosts_env(sshd, port=None):
    """Variables under which `ssh ANY-NAME` logs in to `sshd`, through `port` if that is given."""
    key, tools = sshd.folder / "user_key", sshd.folder / "user-bin"
    if not tools.exists():
        tools.mkdir()
        sshd.authorize(make_key(key))
        address = [f"-oHostName={sshd.host}", f"-oPort={port or sshd.port}", "-oLogLevel=ERROR"]
        ssh = shlex.join([shutil.which("ssh"), *sshd.client_options(key), *address])
        write_script(tools / "ssh", f'#!/bin/sh\nexec {ssh} "$@"\n')
    return {"PATH": f"{tools}:{os.environ['PATH']}"}
