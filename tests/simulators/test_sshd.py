import socket
import subprocess

import pytest

from tests.simulators.sshd import Relay, Sshd, make_key
from tests.simulators.support import exists, ssh


@pytest.fixture
def key(tmp_path):
    return tmp_path / "key"


@pytest.fixture
def sshd(tmp_path, key):
    with Sshd(tmp_path / "a server", env={"GREETING": "a b"}, banner="Hello\n") as sshd:
        sshd.authorize(make_key(key))
        yield sshd


def test_a_login_gets_its_own_home_and_environment(sshd, key):
    done = ssh(sshd, key, 'echo "$HOME|$PWD|$PATH|$GREETING"; cat; exit 3', input="typed")
    assert done.stdout == f"{sshd.home}|{sshd.home}|/usr/bin:/bin|a b\ntyped"
    assert "Hello" in done.stderr
    assert done.returncode == 3


def test_scp(sshd, key):
    options = [*sshd.client_options(key), "-P", str(sshd.port)]
    subprocess.run(["scp", *options, __file__, f"{sshd.user}@{sshd.host}:copy"], check=True)
    assert (sshd.home / "copy").exists()


def test_refused_logins(sshd, key):
    sshd.refuse_logins()
    assert "Permission denied (publickey)" in ssh(sshd, key, "true").stderr
    sshd.refuse_logins(False)
    assert ssh(sshd, key, "true").returncode == 0


def test_stop_ends_detached_processes(sshd, key):
    pid = int(ssh(sshd, key, "env -i setsid sleep 600 </dev/null &>/dev/null & echo $!").stdout)
    assert exists(pid)
    sshd.stop()
    assert not exists(pid)


@pytest.fixture
def relayed():
    """A relay, and a function that gives both ends of a new connection through it."""
    ends = []

    def connect():
        ends.append(socket.create_connection((relay.host, relay.port), timeout=10))
        ends.append(listener.accept()[0])
        near, far = ends[-2:]
        far.settimeout(10)
        near.sendall(b"?")
        assert far.recv(1) == b"?"
        return near, far

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Relay(listener.getsockname()[1]) as relay,
    ):
        yield relay, connect
    for end in ends:
        end.close()


def test_relay_passes_on_a_half_close(relayed):
    near, far = relayed[1]()
    near.shutdown(socket.SHUT_WR)
    assert far.recv(1) == b""
    far.sendall(b"!")
    assert near.recv(1) == b"!"


def test_cut_resets_both_ends(relayed):
    relay, connect = relayed
    ends = connect()
    relay.cut()
    for end in ends:
        with pytest.raises(ConnectionResetError):
            end.recv(1)


def test_freeze_silences_only_current_connections(relayed):
    relay, connect = relayed
    near, far = connect()
    relay.freeze()
    near.sendall(b"lost")
    near.close()
    connect()
    far.settimeout(0.3)
    with pytest.raises(TimeoutError):
        far.recv(1)


def test_refuse(relayed):
    relay, connect = relayed
    relay.refuse(True)
    with pytest.raises(ConnectionRefusedError):
        connect()
    relay.refuse(False)
    connect()


def test_cut_after_strikes_once(relayed):
    relay, connect = relayed
    near, _ = connect()
    relay.cut_after(4)
    near.sendall(b"123456")
    with pytest.raises(ConnectionResetError):
        near.recv(1)
    near, far = connect()
    near.sendall(b"123456")
    assert far.recv(6) == b"123456"
