"""The options of our SSH commands, against the real client and server."""

import subprocess

import pytest

from pytest_remotegpu.core.model import Instance, Status
from pytest_remotegpu.providers import load_provider
from tests.providers.support import settings_with
from tests.simulators.processes import write_script
from tests.simulators.sshd import Sshd, client_env, make_key


@pytest.mark.machines
@pytest.mark.parametrize(
    "folder", ["100%", "%h %%d", 'it\'s "odd"\\', "a=b #c $HOME", "${HOME} $${"]
)
def test_a_rented_machine_is_reached_whatever_folder_holds_the_key(tmp_path, monkeypatch, folder):
    """A run's key lies under TMPDIR, and that of a kept machine under HOME."""
    key = tmp_path / folder / "key"
    key.parent.mkdir()
    for name, value in client_env(tmp_path / "client").items():
        monkeypatch.setenv(name, value)
    with Sshd(tmp_path / "sshd") as sshd:
        sshd.authorize(make_key(key))
        (sshd.home / "remotegpu").mkdir()
        write_script(sshd.home / "remotegpu/python", "#!/bin/sh\necho in\n")
        instance = Instance("7", "label", Status.RUNNING, addresses=((sshd.host, sshd.port),))
        (route,) = load_provider(settings_with()).connect(instance, "pass", key)
        done = subprocess.run(
            route.command, env=route.environment, input="", capture_output=True, text=True
        )
    assert (done.stdout, done.stderr) == ("in\n", "")
    assert key.with_name("known_hosts-7").exists()
