"""The ledger: which runs a computer takes for its own, and whether they are alive."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

from pytest_remotegpu.state import ledger
from pytest_remotegpu.state.ledger import Ledger, ledger_folder, recorded_runs
from tests.simulators.processes import write_script

ACCOUNT = "runpod https://api.runpod.io"
IOREG = """\
+-o J314sAP  <class IOPlatformExpertDevice, id 0x100000219, registered>
    {{
      "IOPlatformSerialNumber" = "X0000000"
      "IOPlatformUUID" = "{}"
    }}
"""


@pytest.fixture(params=["linux", "darwin"])
def become(request, monkeypatch, tmp_path):
    """Gives this computer a host name, and an id in the place where its system keeps one."""
    source = tmp_path / "id"
    write_script(tmp_path / "ioreg", f"#!/bin/sh\ncat '{source}'\n")
    monkeypatch.setattr(sys, "platform", request.param)
    monkeypatch.setattr(ledger, "_MACHINE_ID_FILE", source)
    monkeypatch.setattr(ledger, "_IOREG", os.fspath(tmp_path / "ioreg"))

    def become(host, computer):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        source.unlink(missing_ok=True)
        if computer is not None:
            source.write_text((IOREG if request.param == "darwin" else "{}\n").format(computer))

    return become


def found():
    return [(run.id, run.alive) for run in recorded_runs(ACCOUNT)]


def test_a_run_is_still_ours_after_a_change_of_host_name(become):
    become("home.lan", "AAAA-1111")
    run = Ledger("run", ACCOUNT, 0)
    become("cafe.lan", "AAAA-1111")
    assert found() == [("run", True)]
    run.close(all_gone=False)
    assert found() == [("run", False)]
    assert "AAAA-1111" not in (ledger_folder() / "run.jsonl").read_text()


@pytest.mark.parametrize("ids", [("AAAA-1111", "BBBB-2222"), ("", ""), (None, None)])
def test_a_run_of_another_computer_in_a_shared_home_is_not_ours(become, ids):
    become("login1", ids[0])
    Ledger("run", ACCOUNT, 0).close(all_gone=False)
    assert found() == [("run", False)]
    become("login2", ids[1])
    assert found() == []


def test_a_ledger_of_the_first_release_opens(become):
    ledger_folder().mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "data/v1/ledger.jsonl", ledger_folder() / "old.jsonl")
    become("laptop.local", "AAAA-1111")
    (run,) = recorded_runs(ACCOUNT)
    assert (run.id, run.alive, run.expires) == ("old", False, 1_800_003_660)
    assert list(recorded_runs("another account")) == []
    become("another.local", "AAAA-1111")
    assert found() == []
