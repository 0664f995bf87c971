"""Kept machines, and the commands that use machines for other things than tests."""

import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys

import pytest

from tests.e2e.suites import passing
from tests.harness import LOGS, SCRIPTS, SSH, gate, reached, slow_case, wait_until
from tests.simulators.vast.market import make_offer

KEEP = (*SSH, "--remote-gpu-keep=10m", "--remote-gpu-check=")


def states(project):
    return [row["run_state"] for row in json.loads(project.remotegpu("ps", "--json").output)]


def test_the_next_runs_get_only_what_changed(project, sim):
    project.write({"pytest.ini": "[pytest]\npythonpath = ."})
    project.write(
        {"kernel.cu": "one", "old/gone.py": "", "data.txt": "sound"},
        test_it="""
        import os, pathlib
        def test_it(record_property):
            record_property("installs", len(open(os.path.expanduser("~/installs")).read()))
            assert open("kernel.so").read() == open("kernel.cu").read()
            assert open("data.txt").read() == "sound"
            pathlib.Path("data.txt").write_text("spoilt")
        """,
    )
    # As with many a build tool, a binary that exists is taken to be up to date.
    install = (
        "--remote-gpu-install=printf x >> ~/installs; cp -n kernel.cu kernel.so; test ! -e bad"
    )

    def run(*options, keep=KEEP):
        result = project.pytest(*keep, install, *options)
        assert result.code == 0, result
        return result

    project.write({"bad": ""})
    failed = project.pytest(*KEEP, install)
    assert failed.code == 3, failed
    assert "1 kept for " in failed.output.splitlines()[-1]
    assert failed.report["machines"][0]["fate"] == "kept"
    assert "Spared 1 machine" in project.remotegpu("reap").output

    (project.path / "bad").unlink()
    project.write(test_old="def test_old(): import old.gone")
    assert run().tests["test_it"]["numbers"] == {"installs": 2}

    (project.path / "old/gone.py").unlink()
    (project.path / "kernel.cu").touch()
    project.write(
        test_old="import pytest\ndef test_gone(): pytest.raises(ImportError, __import__, 'old')"
    )
    result = run("--remote-gpu-secret=TOKEN=hush-hush", "--remote-gpu-env=A=b c")
    assert (result.tests["test_it"]["numbers"], len(result.tests)) == ({"installs": 2}, 2)

    shell = project.remotegpu("shell", "--", 'cat data.txt; echo " $A.$TOKEN."; exit 7')
    assert (shell.code, shell.output.splitlines()[-1]) == (7, "spoilt b c.."), shell

    project.write({"kernel.cu": "two"})
    assert run(keep=SSH).tests["test_it"]["numbers"] == {"installs": 3}
    assert (len(sim.instances), len(sim.calls("search")), sim.billing()) == (1, 1, [])
    assert not list(project.base.glob("home/.local/state/remotegpu/kept/*"))
    assert project.remotegpu("shell").code == 4


def test_a_project_that_is_installed_as_a_copy_is_installed_again(project, sim):
    project.write(
        {
            "pyproject.toml": "[project]\nname = 'lib'\nversion = '1'",
            "src/lib/__init__.py": "VALUE = 1",
            "tests/test_it.py": "import lib\ndef test_it(): assert lib.VALUE == 1",
        }
    )
    first = project.pytest(*KEEP, "--remote-gpu-install=pip install .")
    assert first.code == 0, first
    project.write({"src/lib/__init__.py": "VALUE = 2"})
    result = project.pytest(*KEEP, "--remote-gpu-install=pip install .")
    assert (result.code, len(sim.instances)) == (1, 1), result
    assert result.tests["test_it"]["message"].startswith("assert 2 == 1")
    # Only the first has pulled the image.
    assert result.report["machines"][0]["cost_usd"] < first.report["machines"][0]["cost_usd"] / 2


def test_two_runs_never_share_one_and_a_killed_taker_is_swept(project, sim, tmp_path):
    project.write(passing(1))
    assert project.pytest(*KEEP).code == 0
    assert states(project) == ["kept"]
    project.write(test_slow=f"def test_slow(): {gate(tmp_path / 'go')}")
    taker = project.start(*KEEP, "test_slow.py")
    taker.wait_for(lambda: reached(tmp_path / "go"))
    assert project.pytest(*KEEP, "test_00.py").code == 0
    assert states(project) == ["live", "kept"]
    taker.process.send_signal(signal.SIGKILL)
    taker.finish()
    project.remotegpu("reap")
    assert sim.billing() == sim.instances[1:]

    assert project.pytest(*SSH, "test_00.py", "--remote-gpu-vram=20").code == 0
    assert (len(sim.instances), len(sim.billing())) == (3, 1)
    project.remotegpu("reap", "--kept")
    assert not sim.billing()


def test_a_machine_that_was_kept_by_a_run_that_died_before_recording_it_is_swept(project, sim):
    project.write(passing(1))
    (project.base / "dying.py").write_text(
        "import os\nfrom pytest_remotegpu.state.warm_pool import KeptMachine\n"
        "KeptMachine.store = lambda *_: os.kill(os.getpid(), 9)"
    )
    command = f"import dying, pytest; pytest.main({[*project.load, *KEEP]})"
    killed = project.spawn(sys.executable, "-c", command, env={"PYTHONPATH": str(project.base)})
    assert (killed.finish().code, len(sim.billing())) == (-signal.SIGKILL, 1)
    assert project.pytest(*SSH).code == 0
    assert (len(sim.instances), sim.billing()) == (2, [])


def test_shell_on_a_terminal(project, sim):
    project.write(passing(1))
    assert project.pytest(*KEEP, "--remote-gpu-env=CARD=fast").code == 0
    ours, theirs = os.openpty()
    shell = subprocess.Popen(
        [SCRIPTS / "remotegpu", "shell"],
        cwd=project.path,
        env={**project.environment, "TERM": "dumb"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    try:
        os.write(ours, b"test -t 0 && echo $CARD-$(ls test_*)-$(python -c 'print(6 * 7)')\n")
        wait_until(lambda: shows(b"fast-test_00.py-42"))
        assert states(project) == ["live"]
        os.write(ours, b"exit 3\n")
        assert shell.wait(60) == 3
    finally:
        shell.kill()
        os.close(ours)
        os.close(theirs)
    assert states(project) == ["kept"]


def test_a_kept_machine_ends_itself_within_the_budget(project, sim):
    project.write(passing(1))
    result = project.pytest(*SSH, "--remote-gpu-keep=4s", "--remote-gpu-lease=1h")
    assert result.code == 0, result
    wait_until(lambda: not sim.billing())
    assert all(call.from_container for call in sim.calls("destroy"))

    result = project.pytest(*SSH, "--remote-gpu-keep=8h", "--remote-gpu-budget=0.1")
    assert " kept for 1h" in result.output, result


@pytest.mark.parametrize(
    ("fault", "options", "why"),
    [
        ("watchdog_blocked", {"variant": "unreachable"}, "it cannot reach the provider's API"),
        slow_case("watchdog_blocked", {"variant": "no_key"}, "it has no key of its own"),
        slow_case("bad_key", {"caller": "container", "variant": "401", "times": None}, "HTTP 401"),
    ],
    ids=["unreachable", "no key", "refused"],
)
def test_a_machine_that_cannot_end_itself_is_not_kept(project, sim, fault, options, why):
    project.write(passing(1))
    sim.inject(fault, **options)
    result = project.pytest(*KEEP)
    assert (result.code, sim.billing()) == (0, []), result
    assert re.search(f"m0 cannot be kept: .*{why}", result.output), result
    assert result.report["machines"][0]["fate"] == "finished"


def test_a_kept_machine_is_taken_only_if_the_projects_torch_runs_on_its_gpu(project, sim):
    sim.offers[:] = [
        make_offer(1, gpu_name="RTX 5060 Ti", dph_base=0.05),
        make_offer(2, dph_base=0.15),
    ]
    machines = []
    # No default image has these, so all three runs have the same one. 2.7.0 is for CUDA 12.6.
    for version in ("2.9.0", "2.7.0", "2.9.0"):
        project.write({**passing(1), "requirements.txt": f"torch=={version}"})
        result = project.pytest(
            *(KEEP[:-2] if machines else KEEP), KEEP[-1], "--remote-gpu-install="
        )
        assert result.code == 0, result
        (machine,) = result.report["machines"]
        machines.append((machine["gpu"], machine["instance"], machine["provider"]))
        why = "7001 is not used, since the project's CUDA packages may not run on it"
        assert (why in result.output) == (version == "2.7.0"), result
    assert len({each.request["image"] for each in sim.instances}) == 1
    assert machines == [("RTX 5060 Ti", "7001", "vast"), ("RTX 4090", "7002", "vast"), machines[0]]


@pytest.mark.slow
def test_the_hint_ends_only_this_projects_machines(project, sim):
    project.write({"one's/test_a.py": "def test(): pass", "two/test_b.py": "def test(): pass"})
    hints = []
    for name in ("one's", "two"):
        command = (SCRIPTS / "pytest", *project.load, *KEEP, "--remote-gpu-root=.")
        result = project.spawn("env", "-C", name, *command).finish()
        hints += re.findall("`remotegpu (reap .*)` ends that", result.output)
    above = project.remotegpu("reap", "--kept=.")
    assert f"No machine is kept for a project whose root is {project.path} " in above.output
    assert project.remotegpu(*shlex.split(hints[0])).code == 0
    assert sim.billing() == sim.instances[1:] != []


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "fate"), [(signal.SIGINT, "kept"), (signal.SIGTERM, "stopped")])
def test_ctrl_c_in_the_build_keeps_the_install(project, sim, sent, fate):
    began, installs = project.base / "began", project.base / "installs"
    project.write({**passing(1), "slow": ""})
    options = (
        f"--remote-gpu-install=printf x >> {installs}",
        f"--remote-gpu-build=mkdir out; test ! -e sl?w || {{ touch {began} out/half; sleep 600; }}",
    )
    run = project.start(*KEEP, *options)
    run.wait_for(began.exists)
    run.process.send_signal(sent)
    assert run.finish().report["machines"][0]["fate"] == fate
    (project.path / "slow").unlink()
    project.write(test_clean="import os\ndef test_clean(): assert os.listdir('out') == []")
    assert project.pytest(*SSH, *options).code == 0
    assert installs.read_text() == ("x" if fate == "kept" else "xx")


@pytest.mark.slow
def test_a_kept_machine_has_its_repository_and_is_checked_again(project, sim):
    project.write(
        test_it="""
        import subprocess
        def test_git(): assert subprocess.getoutput("git show -s --format=%s") == "A"
        """
    )
    project.commit("A")
    options, fates = (*KEEP[:-1], "--remote-gpu-workers=1"), []
    for has_failed in (False, False, True):
        if has_failed:
            (home,) = sim.folder.glob("instance-*/home")
            (home / "gpu-lost").touch()
        result = project.pytest(*options)
        assert result.code == 0, result
        fates.append([each["fate"].partition(":")[0] for each in result.report["machines"]])
    assert fates == [["kept"], ["kept"], ["lost", "kept"]]


def test_reap_destroys_a_kept_machine_whose_record_is_cut_short(project, sim):
    project.write(passing(1))
    assert project.pytest(*KEEP).code == 0
    (record,) = project.base.glob("home/**/kept/*/machine.json")
    record.write_bytes(record.read_bytes()[:100])
    assert states(project) == ["kept"]
    assert (project.remotegpu("reap", "--kept").code, sim.billing()) == (0, [])


@pytest.mark.parametrize("link", [LOGS, ("--remote-gpu", "--remote-gpu-provider=local")])
def test_keep_is_refused_where_it_cannot_work(project, sim, link):
    project.write(passing(1))
    project.push()
    result = project.pytest(*link, "--remote-gpu-keep=1m")
    assert (result.code, sim.instances) == (4, []), result
    assert "keep" in result.output


def test_exec_runs_a_command_on_each_model(project, sim):
    project.write(
        {"pytest.ini": "[pytest]\naddopts = -p missing --cov -x"},
        train="""
        import subprocess, sys
        name = subprocess.check_output(["nvidia-smi", "-L"], text=True)
        print("::error::", sys.argv[1:], open("installed").read())
        open("model.bin", "w").write(name)
        sys.exit(42 if "3090" in name else 0)
        """,
    )
    options = ("--matrix=3090,4090", "--install=printf yes > installed", "--artifacts=*.bin")
    result = project.remotegpu("exec", *options, "--", "python", "train.py", "$(id)", "--budget")
    assert result.code == 42, result
    for model in ("3090", "4090"):
        assert f"[{model}] : :error:: ['$(id)', '--budget'] yes" in result.output
    assert len(list(project.path.glob("remote-gpu-artifacts/*/model.bin"))) == 2
    assert not sim.billing()


@pytest.mark.parametrize(
    ("words", "code", "output"),
    [
        (["--", sys.executable, "-c", "print('a\\n\\nb', end='')"], 0, "a\n\nb"),
        (["no-such-program"], 127, "not found"),
        (["--", "kill -9 $$"], 137, ""),
        (["--install=false", "true"], 3, ""),
        ([], 4, ""),
    ],
)
def test_exec_passes_on_output_and_exit_code(project, words, code, output):
    script = '"$@" 2>errors'
    command = ("sh", "-c", script, "sh", SCRIPTS / "remotegpu", "exec", "--provider=local", *words)
    result = project.spawn(*command).finish()
    assert result.code == code, (project.path / "errors").read_text()
    assert output in result.output if code == 127 else result.output == output
