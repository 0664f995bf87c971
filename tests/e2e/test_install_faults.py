"""Installs that go wrong on a machine: a bad network, a stall, a full disk."""

import os
import socket
import subprocess

import pytest

from tests.e2e.suites import passing
from tests.harness import BOTH_LINKS, SSH


def on_the_first_host(project, command):
    return f"--remote-gpu-install=if mkdir {project.base}/first 2>/dev/null; then {command}; fi"


def test_a_host_that_cannot_reach_the_index_is_replaced(project, sim):
    project.write(passing(1))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        index = f"http://127.0.0.1:{silent.getsockname()[1]}"
        pip = f"PIP_NO_INDEX=0 pip install --timeout=0.2 --retries=1 -i {index} six"
        result = project.pytest(*SSH, on_the_first_host(project, pip), "-v")
    assert (result.code, len(sim.instances), sim.billing()) == (0, 2, []), result
    assert "[m0] ERROR: No matching distribution found for six" in result.output


@pytest.mark.slow
@BOTH_LINKS
def test_a_host_whose_install_stalls_is_replaced(project, sim, link):
    project.write(passing(1))
    project.push()
    stall = on_the_first_host(project, "echo Downloading; sleep 600")
    result = project.pytest(*link, stall, "--remote-gpu-boot-timeout=30s")
    assert (result.code, len(sim.instances), sim.billing()) == (0, 2, []), result


@pytest.fixture
def small_disk(project, sim):
    """Puts the machines on a file system of their own."""
    folder = project.base / "disk"
    folder.mkdir()
    if os.geteuid() or subprocess.call(["mount", "-t", "tmpfs", "-o", "size=60m", "none", folder]):
        pytest.skip("mounting a file system needs root")
    make = sim.image.container
    sim.image.container = lambda path, *a, **k: make(folder / path.name, *a, **k)
    yield
    project.close()
    subprocess.call(["umount", "--lazy", folder])


FILL = "cat /dev/zero > big; sleep 600"


@pytest.mark.slow
@pytest.mark.usefixtures("small_disk")
@BOTH_LINKS
@pytest.mark.parametrize("when", ["upload", "install", "test"])
def test_a_full_disk_is_named(project, sim, link, when):
    command = FILL if when == "test" else ""
    project.write(test_a=f"import os\ndef test_a(): os.system({command!r})")
    if when == "upload":
        (project.path / "data").write_bytes(os.urandom(50 << 20))
    project.push()
    result = project.pytest(*link, f"--remote-gpu-install={FILL if when == 'install' else ''}")
    assert (result.code, len(sim.instances), sim.billing()) == (3, 1, []), result
    assert "the disk of m0 is full: raise `disk`" in result.output
