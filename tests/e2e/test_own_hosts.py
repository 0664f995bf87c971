"""Provider `ssh`, against real sshd servers."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.bisection.test_command import INSTALL, bisect, history
from tests.e2e.keeping import KEEP, interrupt_then_reuse
from tests.e2e.suites import passing
from tests.e2e.test_vast_logs import midway
from tests.harness import gate, is_running, reached, wait_until
from tests.simulators.image import Gpu
from tests.simulators.sshd import Relay, Sshd, make_key


@pytest.fixture
def add_host(project, image):
    """Hosts are known by name through the user's SSH config, with their keys checked."""
    key, config, known = (project.base / name for name in ("key", "config", "known_hosts"))
    make_key(key)
    config.write_text(
        f"IdentityFile {key}\nUserKnownHostsFile {known}\nStrictHostKeyChecking yes\n"
    )
    # ssh looks for its config in the account's home, whatever HOME says.
    wrapper = project.base / "bin" / "ssh"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {config} "$@"\n')
    wrapper.chmod(0o755)
    project.environment["PATH"] = f"{wrapper.parent}:{project.environment['PATH']}"
    project.environment["REMOTE_GPU_PROVIDER"] = "ssh"

    with ExitStack() as stack:

        def add(name, gpus=1, trusted=True, model=Gpu.name):
            container = image.container(project.base / name, gpus=[Gpu(model)] * gpus)
            sshd = Sshd(project.base / f"{name}-sshd", home=container.home, env=container.env)
            stack.enter_context(sshd)
            sshd.authorize(key.with_suffix(".pub").read_text())
            relay = Relay(sshd.port)
            stack.callback(relay.stop)
            with config.open("a") as file:
                file.write(f"Host {name}\n HostName 127.0.0.1\n Port {relay.port}\n")
            if trusted:
                with known.open("a") as file:
                    file.write(f"[127.0.0.1]:{relay.port} {sshd.host_key}\n")
            return SimpleNamespace(sshd=sshd, relay=relay, container=container)

        yield add


def assert_left_clean(host):
    wait_until(lambda: len(host.sshd.pids()) <= 1)
    assert not list(host.container.home.glob(".cache/remotegpu/*"))


def test_a_named_conda_environment_and_a_socket_in_tmp_path(project, add_host):
    host = add_host("gpu1")
    prefix, seen = host.container.python.parents[1], project.base / "seen"
    project.write(
        {
            f"{prefix}/conda-meta/state": '{"env_vars": {"STORED": "a b"}}',
            f"{prefix}/etc/conda/activate.d/cuda.sh": 'export CUDA_HOME="$CONDA_PREFIX/$STORED"',
        },
        test_a=f"""
        import os, socket
        def test_a_socket_with_quite_a_long_name(tmp_path):
            assert os.environ["CUDA_HOME"] == "{prefix}/a b"
            socket.socket(socket.AF_UNIX).bind(str(tmp_path / "control.socket"))
            open({str(seen)!r}, "w").write(os.environ["PYTEST_DEBUG_TEMPROOT"])
        """,
    )
    python = f"--remote-gpu-python={host.container.python}"
    result = project.pytest("--remote-gpu", "--remote-gpu-hosts=gpu1", python)
    assert (result.code, result.totals) == (0, {"passed": 1}), result
    assert_left_clean(host)
    assert not os.path.exists(seen.read_text())


def test_a_killed_test_leaves_neither_torchs_lock_nor_a_daemon(project, add_host):
    host, build, seen = add_host("gpu1"), project.base / "build", project.base / "seen"
    project.write(
        {"../build/build.ninja": ""},
        test_a=f"""
        import os, subprocess, time
        def lock():
            # As torch.utils.file_baton does.
            return os.open("{build}/lock", os.O_CREAT | os.O_EXCL)
        def test_builds_for_ever():
            lock()
            time.sleep(600)
        def test_builds():
            os.close(lock())
        def test_leaves_a_daemon():
            command = "sleep 600 & echo $! > {seen}"
            subprocess.run(command, shell=True, env={{}}, start_new_session=True)
        """,
    )
    result = project.pytest(
        "--remote-gpu", "--remote-gpu-hosts=gpu1", "--remote-gpu-test-timeout=4s"
    )
    assert (result.code, result.totals) == (1, {"failed": 1, "passed": 2}), result
    assert_left_clean(host)
    assert not is_running(int(seen.read_text()))


def test_each_gpu_is_a_worker(project, add_host):
    one, two = add_host("gpu1", gpus=2), add_host("gpu2")
    held, seen = project.base / "held", project.base / "seen"
    note = f"open({str(seen)!r}, 'a').write(os.environ.get('CUDA_VISIBLE_DEVICES', 'all') + ' ')"
    hosts = f"--remote-gpu-hosts=gpu1,{two.sshd.user}@127.0.0.1:{two.relay.port}"
    project.write({f"test_{n}.py": f"def test(): import os; {note}; {gate(held)}" for n in "abc"})
    run = project.start("--remote-gpu", hosts)
    run.wait_for(lambda: reached(held) == 3)
    held.touch()
    result = run.finish()
    assert (result.code, sorted(seen.read_text().split())) == (0, ["0", "1", "all"]), result
    assert result.report["tests"][0]["gpu"] == "NVIDIA GeForce RTX 4090"
    assert_left_clean(one)
    assert_left_clean(two)


def test_the_install_sees_the_hosts_packages_and_changes_none(project, add_host):
    host = add_host("gpu1")
    project.write(
        {"pyproject.toml": '[project]\nname = "library"\nversion = "1"', "src/library.py": ""},
        test_a="""
        import subprocess, library
        def test_a(): subprocess.Popen(["sleep", "600"], start_new_session=True)
        """,
    )
    result = project.pytest("--remote-gpu", "--remote-gpu-hosts=gpu1")
    assert (result.code, result.totals) == (0, {"passed": 1}), result
    listing = subprocess.check_output([host.container.python, "-m", "pip", "list"], text=True)
    assert "pytest" in listing
    assert "library" not in listing
    assert_left_clean(host)


def test_the_hosts_own_copy_of_the_project_is_not_tested(project, add_host):
    host = add_host("gpu1")
    (site,) = host.container.python.parents[1].glob("lib/*/site-packages")
    (site / "library.py").write_text("copy = 'old'")
    project.write(
        {"pyproject.toml": '[project]\nname = "library"\nversion = "1"'}
        | {"library/__init__.py": "copy = 'new'"}
        | {"tests/test_a.py": "import library\ndef test_a(tmp_path): assert library.copy == 'new'"}
    )
    result = project.pytest("--remote-gpu", "--remote-gpu-hosts=gpu1")
    assert result.code == 0, result
    assert not list(host.container.home.glob("tmp/pytest-of-*"))


def test_doctor_tries_each_host(project, add_host):
    add_host("good")
    add_host("down").relay.refuse(True)
    result = project.remotegpu("doctor", "--hosts=good,down", "--json")
    checks = {row["check"]: row["result"] for row in json.loads(result.output)}
    assert (result.code, checks["good"], checks["down"]) == (4, "ok", "problem")


@pytest.mark.parametrize("harm", ["cut", "freeze"])
def test_a_broken_connection_resumes(project, add_host, harm):
    host = add_host("gpu1")
    held, notes = midway(project)
    run = project.start("--remote-gpu", "--remote-gpu-hosts=gpu1", "--remote-gpu-lease=20s")
    run.wait_for(lambda: reached(held))
    getattr(host.relay, harm)()
    held.touch()
    result = run.finish()
    assert (result.code, notes(), reached(held)) == (0, ["a", "b", "c", "e"], 1), result


def test_a_host_is_retried_and_the_run_goes_on_without_another(project, add_host):
    late, down = add_host("late"), add_host("down")
    late.relay.refuse(True)
    down.relay.refuse(True)
    project.write(passing(2))
    run = project.start("--remote-gpu", "--remote-gpu-hosts=down,late")
    run.wait_for(lambda: run.output.count("connecting") == 2)
    late.relay.refuse(False)
    result = run.finish()
    assert (result.code, result.totals) == (0, {"passed": 4}), result


def test_an_unknown_host_key_is_not_accepted(project, add_host):
    add_host("gpu1", trusted=False)
    project.write(passing(1))
    result = project.pytest("--remote-gpu", "--remote-gpu-hosts=gpu1")
    assert (result.code, "Host key verification failed" in result.output) == (3, True), result


def test_a_killed_controller_leaves_nothing_after_the_lease(project, add_host):
    host = add_host("gpu1")
    held, _ = midway(project)
    run = project.start("--remote-gpu", "--remote-gpu-hosts=gpu1", "--remote-gpu-lease=6s")
    run.wait_for(lambda: reached(held))
    run.process.kill()
    assert_left_clean(host)


@pytest.mark.parametrize("hosts", ["", "-oProxyCommand=id", "a b", "host:port"])
def test_bad_hosts_are_refused(project, hosts):
    args = ("--remote-gpu", "--remote-gpu-provider=ssh", f"--remote-gpu-hosts={hosts}")
    result = project.spawn(sys.executable, "-m", "pytest", *project.load, *args).finish()
    assert (result.code, bool(re.search("ERROR: .*hosts", result.output))) == (4, True), result


def test_a_matrix_finds_the_host_for_each_model(project, add_host):
    add_host("old", model="NVIDIA A100-SXM4-80GB")
    add_host("new")
    project.write(passing(1, 1))
    options = ("--remote-gpu-hosts=old,new", "--remote-gpu-matrix=4090,A100,T4")
    result = project.pytest("--remote-gpu", *options)
    hosts = {machine["model"]: machine["host"] for machine in result.report["machines"]}
    assert (result.code, hosts) == (3, {"4090": "new", "A100": "old"}), result
    assert "did not run on T4: no host has only that model: old has NVIDIA A100" in result.output


def test_a_kept_host_is_reused_and_cleans_itself(project, add_host):
    host = add_host("gpu1")
    interrupt_then_reuse(project, "--remote-gpu-hosts=gpu1")
    assert_left_clean(host)
    assert json.loads(project.remotegpu("ps", "--json").output) == []


@pytest.mark.slow
def test_a_kept_host_that_has_lost_its_files_starts_afresh_and_reap_clears_it(project, add_host):
    host, options = add_host("gpu1"), (*KEEP, "--remote-gpu-hosts=gpu1")
    project.write(passing(2))
    assert project.pytest(*options).code == 0
    shutil.rmtree(host.container.home / ".cache/remotegpu")
    result = project.pytest(*options)
    fates = [each["fate"].partition(":")[0] for each in result.report["machines"]]
    assert (result.code, fates) == (0, ["lost", "kept"]), result
    assert "test_01.py" in project.remotegpu("shell", "--", "ls").output
    assert project.remotegpu("reap", "--kept=.").code == 0
    assert_left_clean(host)


@pytest.mark.slow
def test_bisect_keeps_a_host_between_its_steps_and_clears_it_at_the_end(project, add_host):
    host, installs = add_host("gpu1"), project.base / "installs"
    good, _ = history(project, {"test_it.py": "def test_sum(): assert False"})
    result = bisect(project, "--hosts=gpu1", f"{INSTALL}; printf x >> {installs}", f"--good={good}")
    assert (result.code, installs.read_text()) == (0, "x"), result
    assert not list(host.container.home.glob(".cache/remotegpu/*"))
    assert_left_clean(host)
