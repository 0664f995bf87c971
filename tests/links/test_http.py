"""The HTTP link: the gateway, the connection to it, and both under a real agent."""

import ast
import http.client
import os
import queue
import random
import sys
import threading
import time
from argparse import Namespace
from collections import Counter

import pytest

from pytest_remotegpu.agent.boot import container
from pytest_remotegpu.agent.boot.gateway import Gateway, GatewayServer
from pytest_remotegpu.agent.boot.packets import (
    MAX_PACKET_BYTES,
    WRITE_WINDOW_BYTES,
    decode_packet,
    encode_packet,
    hash_token,
)
from pytest_remotegpu.core.model import Instance, LinkLost, Received, Status
from pytest_remotegpu.errors import MachineGone, ProviderError
from pytest_remotegpu.links import tunnel
from pytest_remotegpu.links.stream import StreamLink
from pytest_remotegpu.links.tunnel import TunnelConnection
from pytest_remotegpu.providers import MachineTraits
from pytest_remotegpu.providers.base import Launch, Tunnel
from pytest_remotegpu.providers.boot import standalone
from pytest_remotegpu.providers.container import ContainerProvider
from pytest_remotegpu.providers.http import PlainTransport
from pytest_remotegpu.settings import load_settings
from tests.harness import wait_until
from tests.simulators.exposed import ExposedContainer
from tests.simulators.processes import in_background

TOKEN = "the token"
ECHO = "import os\nwhile data := os.read(0, 1 << 16): open(1, 'wb', closefd=False).write(data)"


@pytest.fixture
def gateway():
    gateway = Gateway(hash_token(TOKEN), dict(os.environ))
    yield gateway
    gateway.close()


@pytest.fixture
def port(gateway):
    with GatewayServer(gateway, ("127.0.0.1", 0)) as server:
        in_background(server.serve_forever, 0.02)
        yield server.server_address[1]
        server.shutdown()


def ask(gateway, action, payload=b"", **fields):
    request = {"do": action, "token": TOKEN, "connection": 1, "offset": 0, "size": 99, **fields}
    return decode_packet(gateway.handle(encode_packet(request, payload)))


def echoed(transport, data, writers=1):
    connection = TunnelConnection(Tunnel(transport, TOKEN, writers=writers), 1, ECHO)
    in_background(
        lambda: [connection.write(data[n : n + 99_999]) for n in range(0, len(data), 99_999)]
    )
    received = b""
    while len(received) < len(data) and (piece := connection.read()):
        received += piece
    connection.finish()
    return received


def test_bytes_pass_through_a_real_server(port):
    data = random.Random(0).randbytes(5 << 20)
    assert echoed(PlainTransport(f"http://127.0.0.1:{port}"), data) == data


@pytest.mark.parametrize("writers", [1, 8])
def test_no_fault_of_a_proxy_changes_a_byte(gateway, monkeypatch, writers):
    monkeypatch.setattr(tunnel, "_PAUSES_S", [0] * 100)
    chance, seen, earlier = random.Random(1), Counter(), []

    def proxy(body):
        fault = chance.choice(["lost", "no reply", "cut", "cut reply", "page", "late", *[""] * 12])
        seen[fault] += 1
        if fault == "lost" or len(body) > 40_000:
            raise ProviderError("HTTP 413")
        earlier.append(body)
        if fault == "late":
            in_background(gateway.handle, chance.choice(earlier))
        reply = gateway.handle(body[:-1] if fault == "cut" else body)
        if fault == "no reply":
            raise ProviderError("HTTP 524")
        return {"cut reply": reply[:-1], "page": b"<html>"}.get(fault, reply)

    data = random.Random(0).randbytes(2 << 20)
    assert echoed(proxy, data, writers) == data
    assert len(seen) == 7


def test_a_slow_write_holds_up_neither_the_next_ones_nor_unbounded_memory(gateway):
    ahead = []

    def proxy(body):
        fields, payload = decode_packet(body)
        if fields["do"] == "write" and not fields["offset"]:
            wait_until(lambda: sum(ahead) + len(payload) >= WRITE_WINDOW_BYTES)
        elif fields["do"] == "write" and not gateway.child.written:
            ahead.append(len(payload))
        return gateway.handle(body)

    data = random.Random(0).randbytes(2 * WRITE_WINDOW_BYTES)
    assert echoed(proxy, data, writers=4) == data
    assert sum(ahead) <= WRITE_WINDOW_BYTES + MAX_PACKET_BYTES


def test_chunks_shrink_on_a_slow_uplink(gateway, monkeypatch):
    monkeypatch.setattr(tunnel, "_SLOW_WRITE_S", -1)
    sizes = []

    def proxy(body):
        sizes.append(len(body))
        return gateway.handle(body)

    assert echoed(proxy, bytes(1 << 20)) == bytes(1 << 20)
    assert sum(size > 20_000 for size in sizes) <= 4


def test_a_firewall_sees_no_source_code_or_shell_command(gateway):
    def firewall(body):
        if any(words in body for words in (b"import os", b"/bin/sh")):
            raise MachineGone("HTTP 403")
        return gateway.handle(body)

    assert echoed(firewall, b"/bin/sh -c 'pip install .'") == b"/bin/sh -c 'pip install .'"


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_proxys_health_probe_succeeds(port, method):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, "/")
    response = connection.getresponse()
    assert (response.status, response.read()) == (200, b"")
    connection.close()


@pytest.mark.parametrize("token", [None, "", "wrong", hash_token(TOKEN), 7, "\ud800"])
def test_only_the_token_opens_the_gateway(gateway, token):
    assert ask(gateway, "open", b"pass", token=token) == ({"refused": True}, b"")
    assert gateway.child is None


@pytest.mark.parametrize(
    "body", [b"", b"GET /", encode_packet([]), encode_packet({"token": TOKEN})]
)
def test_junk_is_answered_as_damaged(gateway, body):
    assert decode_packet(gateway.handle(body))[0] == {"damaged": True}


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Length": str(MAX_PACKET_BYTES + 1)}, None),
        ({"Content-Length": "-1"}, None),
        ({"Transfer-Encoding": "chunked"}, b"1\r\na\r\n%x\r\n" % MAX_PACKET_BYTES),
    ],
)
def test_a_long_request_is_refused_unread(port, headers, body):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/", body, headers)
    assert connection.getresponse().status == 413
    connection.close()


def test_a_proxy_may_send_chunks(port):
    transport = PlainTransport(f"http://127.0.0.1:{port}")
    assert echoed(lambda body: transport(iter([body[:9], body[9:]])), b"text") == b"text"


def test_a_late_request_cannot_replace_a_newer_connection(gateway):
    ask(gateway, "open", ECHO.encode())
    first = gateway.child
    ask(gateway, "open", ECHO.encode(), connection=2)
    assert first.process.wait() == -9
    assert "error" in ask(gateway, "open", ECHO.encode())[0]
    assert "error" in ask(gateway, "write", b"old")[0]
    assert "error" in ask(gateway, "write", b"gap", connection=2, offset=2 * WRITE_WINDOW_BYTES)[0]
    ask(gateway, "write", b"new", connection=2)
    assert wait_until(lambda: ask(gateway, "read", connection=2)[1]) == b"new"


def test_a_connection_says_why_it_ended(gateway):
    connection = TunnelConnection(Tunnel(gateway.handle, TOKEN), 1, "raise SystemExit('too old')")
    assert (connection.read(), connection.finish(), connection.gone) == (b"", "too old", None)
    connection = TunnelConnection(Tunnel(gateway.handle, "wrong"), 2, ECHO)
    assert (connection.read(), connection.gone) == (b"", "its gateway has refused the token")


def test_the_start_program_defines_no_name_twice_and_imports_none_of_ours():
    tree = ast.parse(standalone(container), feature_version=(3, 9))
    names = [node.name for node in tree.body if hasattr(node, "name")]
    targets = [node.targets[0] for node in tree.body if isinstance(node, ast.Assign)]
    names += [name.id for each in targets for name in ast.walk(each) if isinstance(name, ast.Name)]
    assert len(names) == len(set(names))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {node.module.partition(".")[0] for node in imports} <= sys.stdlib_module_names


class OneContainer(ContainerProvider):
    name = "one"
    traits = MachineTraits(links=("http",), mirrors_journal=True)
    offers = launch = instances = destroy = None

    def __init__(self, machine, **options):
        options = {f"remote_gpu_{name}": value for name, value in options.items()}
        super().__init__(load_settings(Namespace(**options), {}, None))
        self.machine = machine
        self.reachable = threading.Event()
        self.reachable.set()

    def boot(self, seconds=600):
        launch = Launch("label", time.time() + seconds, time.time() + seconds)
        command = self.boot_command(launch)
        self.machine.start(command)
        return command

    def transport(self, body):
        reply = self.machine.forward(body)[1]
        self.reachable.wait()
        if not self.machine.alive:
            raise MachineGone("its job has ended")
        return reply

    def connect(self, instance, source, key):
        return [Tunnel(self.transport, self.token(instance.label))]

    def read_log(self, instance_id):
        return self.machine.log


@pytest.fixture
def machine(image, tmp_path):
    machine = ExposedContainer(image, tmp_path / "machine")
    yield machine
    machine.stop()


class Unchecked:
    read = staticmethod(bytes.strip)


def test_what_a_dead_machine_had_not_sent_comes_from_its_log(machine):
    provider, events = OneContainer(machine), queue.SimpleQueue()
    command = provider.boot()
    assert provider.token_hash("label") in command[2]
    assert provider.token("label") not in command[2]
    assert provider.token("label") != provider.token("another label")
    link = StreamLink(0, Unchecked, events.put, provider, None, None)
    link.connect(Instance("1", "label", Status.RUNNING))
    assert events.get(timeout=60) == Received(0, [b'{"t":"hello"}'])
    link.handled()
    wait_until(lambda: "RGPU1" in machine.log)
    provider.reachable.clear()
    with (machine.home / "remotegpu" / "journal").open("ab") as journal:
        journal.write(b'2 00000000 {"t":"last words"}\n')
    wait_until(lambda: machine.log.count("RGPU1") == 2)
    machine.kill()
    provider.reachable.set()
    assert events.get(timeout=60) == Received(0, [b'{"t":"last words"}'])
    assert events.get(timeout=60) == LinkLost(0, "its job has ended")


def test_a_container_exits_if_no_controller_comes(machine):
    OneContainer(machine, lease="1").boot()
    wait_until(lambda: not machine.alive)
    assert machine.log.endswith("remotegpu: time is up\n")


@pytest.mark.parametrize(("secret", "mirror"), [(None, True), (["A=b"], False)])
def test_a_journal_that_may_hold_secrets_is_not_mirrored(secret, mirror):
    command = OneContainer(None, secret=secret).boot_command(Launch("label", 0, 0))
    assert f"mirror={mirror}" in command[2]
