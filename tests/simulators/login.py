"""A user's SSH config, under which a test's server is one of their own hosts."""

import os
import shlex
import shutil

from pytest_remotegpu.testing import Backend
from tests.simulators.processes import write_script
from tests.simulators.sshd import Sshd, make_key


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


class OwnHosts(Backend):
    """For provider ssh: hosts of these names, which are all one server. Use it with `with`."""

    def __init__(self, folder, image, names):
        host = image.container(folder / "host")
        self._sshd = Sshd(folder / "sshd", home=host.home, env=host.env)
        self._names = names

    def __enter__(self):
        self._sshd.start()
        return self

    def __exit__(self, *error):
        self._sshd.stop()

    def env(self):
        return {**own_hosts_env(self._sshd), "REMOTE_GPU_HOSTS": self._names}

    def billing(self):
        """The processes beside the server itself."""
        return self._sshd.pids()[1:]
