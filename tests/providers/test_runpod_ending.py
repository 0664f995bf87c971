"""How a pod ends itself: its watchdog, and the start script on images that lack our tools."""

import contextlib
import shutil
import socketserver
import ssl
import subprocess
import sys

import pytest

from pytest_remotegpu.providers.runpod.watchdog import RunpodWatchdog
from tests.harness import wait_until
from tests.providers.batch import aim, load, rent
from tests.simulators.processes import ProcessTree, in_background, write_script
from tests.simulators.runpod import RunpodSimulator
from tests.simulators.service import ServiceHandler

RIGHTS = [
    ("delete", "TERMINATED"),
    ("podTerminate", "TERMINATED"),
    ("stop", "EXITED"),
    ("podStop", "EXITED"),
]


@pytest.fixture
def account(project, monkeypatch):
    with RunpodSimulator(project.base / "runpod", None) as simulator:
        aim(simulator, "runpod", project, monkeypatch)
        yield simulator


@pytest.fixture
def pod(account):
    """It is listed as running, and the test starts its command."""
    account.fates = ["no_runtime"]
    rent(load())
    wait_until(lambda: account.jobs[0].state == "RUNNING")
    return account.jobs[0]


@pytest.fixture
def tools(tmp_path):
    """All that the pod's PATH has."""
    folder = tmp_path / "tools"
    folder.mkdir()
    for name in ("sh", "sleep", "timeout"):
        (folder / name).symlink_to(shutil.which(name))
    return folder


@pytest.fixture
def start(pod, tools, tmp_path):
    """Runs the pod's command with the given programs, and returns its log file."""
    log = tmp_path / "log"
    with contextlib.ExitStack() as stack:

        def start(*programs, edit=lambda script: script, **variables):
            for name in programs:
                (tools / name).symlink_to(shutil.which(name))
            variables.update(PATH=str(tools), RUNPOD_POD_ID=pod.id, RUNPOD_API_KEY=pod.key)
            # This computer's own Pythons are no part of the image.
            script = edit(pod.body["cmd"][1]).replace("/bin/python", "/bin/no-python")
            argv = [*pod.body["entrypoint"], "-c", script]
            output = stack.enter_context(log.open("wb"))
            stack.callback(ProcessTree(argv, variables, tmp_path, output).stop)
            return log

        yield start


@pytest.fixture
def over_tls(account, pod, tmp_path):
    """Returns an edit that aims a script at the same API over TLS, and the certificate's file."""
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with socketserver.TCPServer(("127.0.0.1", 0), ServiceHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.answer, server.bugs = account._answer, account._bugs
        in_background(server.serve_forever, 0.05)
        plain, secure = account.url.removeprefix("http://"), f"localhost:{server.server_address[1]}"

        def edit(script):
            return script.replace(plain, secure).replace("127.0.0.1", "localhost")

        yield edit, str(certificate)
        server.shutdown()


@pytest.mark.parametrize(("right", "state"), RIGHTS)
def test_the_watchdog_tries_each_way(account, pod, tools, monkeypatch, right, state):
    account.pod_key_may = {right}
    for name, value in {"RUNPOD_API_KEY": pod.key, "RUNPOD_POD_ID": pod.id, "PATH": tools}.items():
        monkeypatch.setenv(name, str(value))
    watchdog = RunpodWatchdog({"home": "~", "api": account.url})
    # A stopped pod stays in the account, so deleting gets two rounds to itself.
    for _ in range(1 if state == "TERMINATED" else 3):
        assert account.billing()
        watchdog.end()
    assert (pod.state, account.billing()) == (state, [])


@pytest.mark.parametrize(("right", "state"), RIGHTS)
@pytest.mark.parametrize("program", ["curl", "openssl"])
def test_without_python_the_script_tries_each_way(
    account, pod, start, over_tls, program, right, state
):
    account.pod_key_may = {right}
    edit, certificate = over_tls
    if program == "curl":
        start(program)
    else:
        start(program, edit=edit, SSL_CERT_FILE=certificate)
    wait_until(lambda: pod.state == state)


def test_openssl_gives_the_key_to_no_unverified_server(account, start, over_tls):
    log = start("openssl", edit=over_tls[0])
    wait_until(lambda: log.read_text().count("certificate verify failed") >= len(RIGHTS))
    assert not [request for request in account.requests if request.from_container]


@pytest.mark.parametrize("words", ["pod delete", "remove pod", "pod stop", "stop pod"])
@pytest.mark.parametrize("ender", ["script", "watchdog"])
def test_runpods_own_tool_is_tried_in_its_new_and_old_syntax(
    account, pod, start, tools, monkeypatch, ender, words
):
    account.pod_key_may = set()
    called = tools / "runpodctl.called"
    check = f'[ "$* $RUNPOD_API_KEY" = "{words} {pod.id} {pod.key}" ] && : >"$0.called"'
    write_script(tools / "runpodctl", f"#!/bin/sh\n{check}\n")
    if ender == "script":
        start()
    else:
        monkeypatch.setenv("RUNPOD_API_KEY", pod.key)
        monkeypatch.setenv("RUNPOD_POD_ID", pod.id)
        monkeypatch.setenv("PATH", str(tools))
        watchdog = RunpodWatchdog({"home": "~", "api": account.url})
        for _ in range(3):
            watchdog.end()
    wait_until(called.exists)


def test_an_install_of_python_that_failed_is_tried_again(start, tools, tmp_path):
    write_script(tools / "sleep.draft", "#!/bin/sh\n").replace(tools / "sleep")
    write_script(tools / "dpkg", "#!/bin/sh\n")
    write_script(
        tools / "apt-get",
        f"""#!/bin/sh
        [ "$1" = update ] && exit
        [ -e "$0.failed" ] || {{ : >"$0.failed"; exit 100; }}
        [ "$DEBIAN_FRONTEND" = noninteractive ] || read -r time_zone </dev/tty || exit
        {shutil.which("ln")} -s {sys.executable} {tools}/python3
        """,
    )
    log = start(HOME=str(tmp_path), REMOTE_GPU_LISTEN="127.0.0.1:0")
    wait_until(lambda: "watchdog started" in log.read_text())


@pytest.mark.parametrize("length", [2048, 4000, -10])
def test_a_start_command_that_was_cut_short_ends_the_pod(pod, start, length):
    start("curl", edit=lambda script: script[:length])
    wait_until(lambda: pod.state == "TERMINATED")
