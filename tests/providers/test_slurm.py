"""Provider `slurm`, against a real Slurm of one node."""

import argparse
import gc
import json
import os
import re
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import ClassVar

import pytest

from pytest_remotegpu.core.fleet.labels import Label
from pytest_remotegpu.core.model import Offer, Status
from pytest_remotegpu.errors import KeyRefused, ProviderError, RentingRefused, UsageError
from pytest_remotegpu.providers import Launch, load_provider
from pytest_remotegpu.providers.slurm import holder
from pytest_remotegpu.settings import load_settings
from pytest_remotegpu.testing import Backend, ProviderContract
from tests.e2e.keeping import interrupt_then_reuse
from tests.e2e.suites import passing
from tests.e2e.test_vast_logs import midway
from tests.harness import gate, is_running, reached
from tests.simulators.slurm import SlurmCluster

pytestmark = pytest.mark.slurm


@pytest.fixture
def cluster(request, project, image, monkeypatch):
    """At which the project's runs, and providers in this process, are aimed."""
    login_node = getattr(request, "param", "here") == "login"
    with SlurmCluster(project.base / "slurm", image, login_node) as cluster:
        variables = {**cluster.env(), "REMOTE_GPU_PROVIDER": "slurm", "REMOTE_GPU_POLL": "1"}
        project.environment.update(variables)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield cluster
        project.close()


THROUGH_A_LOGIN_NODE = pytest.mark.parametrize("cluster", ["login"], indirect=True)


def provider_with(**settings):
    variables = {f"REMOTE_GPU_{name.upper()}": str(value) for name, value in settings.items()}
    return load_provider(load_settings(argparse.Namespace(), os.environ | variables, None))


def launch(provider, offer=None, seconds=600, text=""):
    until = provider.now() + seconds
    label = Label(os.urandom(6).hex(), 0, int(until), text)
    return provider.launch(offer or provider.offers()[0], Launch(str(label), until, until))


def listed_as(provider, status):
    return SlurmCluster.wait_until(
        lambda: [each for each in provider.instances() if each.status is status]
    )[0]


def assert_left_clean(cluster):
    assert not cluster.billing()
    assert not list(cluster.node.home.glob("tmp/*"))
    for name in cluster.call("squeue", "-h", "-t", "all", "-o", "%j").split():
        assert not Path("/tmp", name).exists()


class Cluster(Backend):
    def __init__(self, cluster):
        self.cluster = cluster

    def env(self):
        return {**self.cluster.env(), "REMOTE_GPU_POLL": "1"}

    def billing(self):
        return self.cluster.billing()

    def add_foreign(self, count):
        for _ in range(count):
            self.cluster.add_foreign("--hold")

    def foreign(self):
        return self.cluster.foreign()

    def lose_next_create(self):
        complaint = "sbatch: error: Batch job submission failed: Socket timed out on send/recv"
        self.cluster.intercept("sbatch", f'"$real" "$@" >/dev/null; echo {complaint} >&2; exit 1')

    def hold_boot(self):
        self.cluster.call("scontrol", "update", "partition=gpu", "state=down")


class TestContract(ProviderContract):
    provider_name = "slurm"
    not_applicable: ClassVar = {"paged_list": "squeue has no pages"}

    @pytest.fixture
    def backend(self, cluster):
        return Cluster(cluster)


def test_each_shard_has_its_own_gpu_and_nothing_of_this_computer(project, cluster):
    held, seen = project.base / "held", project.base / "seen"
    source = f"""
        import json, subprocess
        def test():
            {gate(held)}
            stray = subprocess.Popen(["sleep", "600"], env={{}}, start_new_session=True)
            with open({str(seen)!r}, "a") as file:
                print(json.dumps([dict(os.environ), __file__, stray.pid]), file=file)
        """
    project.write(test_a=source, test_b=source)
    private = dict.fromkeys(("MY_TOKEN", "SLURM_JWT", "SQUEUE_PARTITION", "SBATCH_WAIT"), "hunter2")
    options = ("--remote-gpu-shards=2", "--remote-gpu-type=4090", "--remote-gpu-env=GIVEN=yes")
    run = project.start("--remote-gpu", *options, env=private)
    run.wait_for(lambda: reached(held) == 2)
    held.touch()
    result = run.finish()
    assert (result.code, result.totals) == (0, {"passed": 2}), result
    shards = [json.loads(line) for line in seen.read_text().splitlines()]
    assert sorted(environ["CUDA_VISIBLE_DEVICES"] for environ, _, _ in shards) == ["0", "1"]
    for environ, file, stray in shards:
        assert environ["GIVEN"] == "yes"
        assert "hunter2" not in str(environ)
        assert str(cluster.folder / "bin") not in environ["PATH"]
        assert Path(file).is_relative_to(cluster.node.home / "tmp")
        assert not is_running(stray)
    assert_left_clean(cluster)


@THROUGH_A_LOGIN_NODE
def test_settings_become_the_job(cluster):
    text = "a,b|c %41 'é' $(id)"
    provider = provider_with(
        type="RTX 4090",
        count=2,
        cores=3,
        ram="1.5GB",
        partition="short",
        account="lab",
        slurm_args="--hold --comment 'a;$(id)'",
    )
    instance = launch(provider, seconds=61, text=text)
    job = cluster.describe(instance.id)
    expected = {
        "CPUs/Task": "3",
        "MinMemoryNode": "1.50G",
        "Partition": "short",
        "Account": "lab",
        "Comment": "a;$(id)",
        "TimeLimit": "00:02:00",
        "Requeue": "0",
    }
    assert {name: job[name] for name in expected} == expected
    assert re.fullmatch("gres[:/]gpu:rtx_4090:2", job["TresPerNode"])
    (listed,) = provider.instances()
    assert (listed.label, listed.gpu) == (instance.label, "rtx_4090")
    assert listed.created_at == pytest.approx(provider.now(), abs=300)
    provider_with().destroy([instance.id])
    assert not cluster.billing()


def test_a_job_of_another_name_or_user_is_never_cancelled(cluster):
    provider = provider_with(slurm_args="--hold")
    own, other = launch(provider), cluster.add_foreign("--hold")
    # Only root can submit for another user, and only root's scancel could reach that job.
    if os.getuid() == 0:
        cluster.add_foreign("--hold", "--uid=daemon", "-J", own.label)
    foreign = cluster.foreign()
    assert [each.id for each in provider.instances()] == [own.id]
    provider.destroy([other, "999", own.id])
    assert (cluster.billing(), cluster.foreign()) == ([], foreign)


def test_what_slurm_refuses_is_said_before_any_job(project, cluster):
    with pytest.raises(UsageError, match=r"Did you mean short\?.*gpu \(2 rtx_4090, 1 a100"):
        provider_with(partition="shrot").check_access()
    with pytest.raises(UsageError, match="unrecognized option '--bogus'"):
        provider_with(slurm_args="--bogus").check_access()
    with pytest.raises(UsageError, match="Invalid generic resource"):
        provider_with(slurm_args="--gres=tape:1").check_access()
    with pytest.raises(RentingRefused, match=r"gpu:9: .*node configuration is not available"):
        launch(provider := provider_with(), Offer("any", "any", "", count=9))
    assert provider.instances() == []


def test_commands(project, cluster):
    rows = json.loads(project.remotegpu("offers", "--json", "--vram=20").output)
    assert [(row["gpu"], row["offers"], row["vram_gb"]) for row in rows] == [
        ("rtx_4090", 2, 24),
        ("a100-sxm4-80gb", 1, 80),
    ]
    result = project.remotegpu("doctor", "--json")
    checks = {row["check"]: row["result"] for row in json.loads(result.output)}
    assert (result.code, checks["offers"], cluster.jobs("all")) == (0, "ok", []), result


def test_a_node_without_python_is_named(cluster):
    provider = provider_with(python="~/no such/python")
    launch(provider)
    assert "found no Python 3.9+" in listed_as(provider, Status.FAILED).detail


def test_running_jobs_are_listed_seldom_unless_something_happens(cluster):
    provider = provider_with(poll="1h")
    instance = launch(provider)
    cluster.wait_until(lambda: cluster.jobs("R"))
    counted = cluster.folder / "listings"
    cluster.intercept("squeue", f'echo >>"{counted}"; exec "$real" "$@"')

    def listings_after_two_polls():
        for _ in range(2):
            provider.instances([instance.label])
        return counted.stat().st_size

    assert listings_after_two_polls() == 1
    provider.connect(instance, "pass", None)
    assert listings_after_two_polls() == 2, "a link that reconnects may have lost its job"
    provider.destroy([instance.id])
    assert listings_after_two_polls() == 4


def test_queued_jobs_are_listed_at_each_poll(cluster):
    provider = provider_with(poll="1h", slurm_args="--hold")
    instance = launch(provider)
    assert provider.instances([instance.label])[0].status is Status.QUEUED
    cluster.call("scancel", instance.id)
    assert provider.instances([instance.label])[0].status is Status.REVOKED


@THROUGH_A_LOGIN_NODE
def test_commands_share_one_login_which_ends_with_the_provider(cluster):
    provider = provider_with()
    for _ in range(3):
        provider.instances()
    assert cluster.relay.connections == 1
    del provider
    gc.collect()
    cluster.wait_until(lambda: len(cluster.login.pids()) == 1)


@THROUGH_A_LOGIN_NODE
def test_the_users_own_shared_login_is_used(cluster):
    """They may have answered a second factor to open it."""
    ssh, shared = cluster.login.folder / "user-bin/ssh", cluster.login.folder / "config"
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        shared.write_text(f"ControlMaster auto\nControlPersist 60\nControlPath {folder}/socket\n")
        ssh.write_text(ssh.read_text().replace(f"-F {os.devnull}", f"-F {shared}"))
        subprocess.run([ssh, "login", "true"], stdin=subprocess.DEVNULL, check=True)
        cluster.login.refuse_logins()
        assert provider_with().instances() == []


def test_the_socket_of_slurms_own_authentication_is_passed_on(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_SACK_SOCKET", "/run/elsewhere/sack.socket")
    cluster.intercept("squeue", '[ "$SLURM_SACK_SOCKET" ] && exec "$real" "$@"')
    assert provider_with().instances() == []


def test_a_job_that_stays_completing_is_not_waited_for(cluster):
    provider = provider_with(slurm_args="--hold")
    instance = launch(provider)
    cluster.intercept("squeue", '"$real" "$@" | sed s/CANCELLED/COMPLETING/')
    provider.destroy([instance.id])
    assert [each.detail for each in provider_with().instances()] == [
        f"job {instance.id} is completing"
    ]
    cluster.wait_until(lambda: not provider.instances())


class TestFaults:
    @THROUGH_A_LOGIN_NODE
    def test_link_cut_then_frozen_with_text_before_the_marker(self, project, cluster):
        first, second = project.base / "first", project.base / "second"
        project.write(test_a=f"def test_a(): {gate(first)}\ndef test_b(): {gate(second)}")
        banner = "echo '7|RUNNING|Welcome'; printf 'no line end'"
        login = cluster.login.folder / "login"
        login.write_text(login.read_text().replace("\n", f"\n{banner}\n", 1))
        options = ("--remote-gpu-lease=12s", "--remote-gpu-retries=0", "--remote-gpu-poll=3s")
        run = project.start("--remote-gpu", "-v", *options)
        run.wait_for(lambda: reached(first))
        cluster.relay.cut()
        first.touch()
        run.wait_for(lambda: "test_a PASSED" in run.output)

        (job,) = cluster.billing()
        cluster.relay.refuse()
        cluster.relay.freeze()
        cluster.wait_until(lambda: not cluster.billing())
        assert cluster.describe(job)["JobState"] == "COMPLETED", "the job must end by itself"
        cluster.relay.cut()
        cluster.relay.refuse(False)
        result = run.finish()
        assert (result.code, result.totals) == (3, {"passed": 1, "error": 1}), result
        assert reached(first) == 1
        assert_left_clean(cluster)

    @THROUGH_A_LOGIN_NODE
    def test_exit_255_shows_what_ssh_said(self, cluster):
        cluster.login.refuse_logins()
        with pytest.raises(KeyRefused, match=r"no login at login \(.*Permission denied"):
            provider_with().check_access()
        cluster.relay.refuse()
        with pytest.raises(ProviderError, match="Connection refused") as raised:
            provider_with().instances()
        assert type(raised.value) is ProviderError

    def test_all_gpus_busy(self, project, cluster):
        hog = cluster.add_foreign("--gres=gpu:3")
        cluster.wait_until(lambda: cluster.jobs("R"))
        project.write(passing(1))
        options = ("--remote-gpu-boot-timeout=8s", "--remote-gpu-retries=0")
        result = project.pytest("--remote-gpu", *options)
        assert result.code == 3, result
        assert re.search(r"m0 is queued: job \d+ waits for Resources \(the GPUs", result.output)
        assert re.search("boot-timeout of 8s.*waits for Resources", result.output)
        assert cluster.jobs() == [hog]

    def test_partition_time_limit(self, cluster):
        provider = provider_with(partition="short")
        launch(provider, seconds=3600)
        assert re.search("Partition.*`timeout`", listed_as(provider, Status.QUEUED).detail)

    def test_client_killed_while_queued(self, project, cluster):
        project.write(passing(1))
        run = project.start("--remote-gpu", "--remote-gpu-slurm-args=--hold")
        run.wait_for(lambda: "waits for JobHeld" in run.output)
        run.process.kill()
        run.process.wait()
        (row,) = json.loads(project.remotegpu("ps", "--json").output)
        assert ([row["id"]], row["status"], row["run_state"]) == (cluster.jobs(), "queued", "dead")
        assert (project.remotegpu("reap").code, cluster.jobs()) == (0, [])

    def test_a_job_that_nobody_enters_gives_its_gpu_back(self, cluster):
        provider = provider_with(lease="0.5s")
        launch(provider)
        assert "heard nothing from us" in listed_as(provider, Status.FAILED).detail
        assert_left_clean(cluster)

    def test_outside_scancel_loses_a_machine_not_a_test(self, project, cluster):
        held = project.base / "held"
        project.write(test_a=f"def test_a(): pass\ndef test_b(): {gate(held)}")
        run = project.start("--remote-gpu", "-v", "--remote-gpu-retries=0")
        run.wait_for(lambda: reached(held) and "test_a PASSED" in run.output)
        cluster.call("scancel", *cluster.billing())
        result = run.finish()
        assert (result.code, result.totals) == (3, {"passed": 1, "error": 1}), result
        assert re.fullmatch(r"lost: job \d+ was cancelled", result.report["machines"][0]["fate"])
        assert_left_clean(cluster)

    def test_time_limit(self, cluster):
        provider = provider_with()
        job = launch(provider).id
        listed_as(provider, Status.RUNNING)
        cluster.call("scontrol", "update", f"job={job}", "EndTime=now+2")
        assert listed_as(provider, Status.REVOKED).detail == f"job {job} reached its time limit"
        assert_left_clean(cluster)

    def test_controller_down_is_not_a_job_gone(self, project, cluster):
        held, _ = midway(project)
        run = project.start("--remote-gpu")
        run.wait_for(lambda: reached(held))
        cluster.cut_off_controller()
        with pytest.raises(ProviderError, match="Unable to contact slurm controller"):
            provider_with().instances()
        run.wait_for(lambda: cluster.failures("squeue") >= 4)
        held.touch()
        run.wait_for(lambda: cluster.failures("scancel"))
        cluster.mend()
        result = run.finish()
        assert (result.code, len(result.report["machines"])) == (0, 1), result
        assert_left_clean(cluster)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_step_gets_a_session_of_its_own_on_condas_python(monkeypatch):
    monkeypatch.delattr(os, "posix_spawn")
    step, door = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours, theirs = socket.socketpair()
    with step, door, ours, theirs:
        socket.send_fds(
            step, [b"import os; os.write(1, b'%d' % os.getsid(0))"], [theirs.fileno()] * 3
        )
        pid = holder.start(door)
        assert os.waitpid(pid, 0)[1] == 0
        assert int(ours.recv(20)) == pid


@pytest.mark.slow
def test_a_kept_job_is_reused_and_ends_itself(project, cluster):
    interrupt_then_reuse(project)
    cluster.wait_until(lambda: not cluster.billing())
    assert_left_clean(cluster)
