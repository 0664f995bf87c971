"""The live link to the simulated Vast, over a real sshd."""

import json
import os
import shutil

import pytest

from tests.e2e.suites import passing
from tests.e2e.test_sharding import tally
from tests.e2e.test_vast_logs import midway
from tests.harness import SCRIPTS, SSH, gate, reached, slow_case


def test_the_working_tree_arrives(project, sim):
    library = project.base / "library"
    library.mkdir()
    (library / "kernel.cu").write_text("committed")
    for args in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Kernel"]):
        project.git(*args, cwd=library)
    project.write({"edited": "old", "deleted": "", "run.sh": "", ".gitignore": "*.bin\n*.pyc"})
    project.commit()
    project.git("submodule", "add", "-q", library.as_uri(), "vendor")
    (project.path / "deleted").unlink()
    (project.path / "run.sh").chmod(0o755)
    (project.path / "link").symlink_to("edited")
    key = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70
    project.write(
        {"edited": "new", "vendor/kernel.cu": "edited", "cache.bin": "", "weights.bin": ""}
        | {
            ".env": "A=1",
            "deploy/key": key,
            "wanted.pem": key,
            "docs/big": "",
            "notes": sim.api_key,
        },
        test_tree="""
        import os
        from pathlib import Path
        def test_tree():
            found = {str(p) for p in Path().rglob("*") if not p.is_dir() and p.suffix != ".pyc"}
            assert {name for name in found if ".git/" not in name} == {
                ".gitignore", ".gitmodules", "edited", "link", "run.sh", "test_tree.py",
                "vendor/kernel.cu", "wanted.pem", "weights.bin",
            }
            assert (os.readlink("link"), Path("link").read_text()) == ("edited", "new")
            assert Path("vendor/kernel.cu").read_text() == "edited"
            assert os.access("run.sh", os.X_OK)
        """,
    )
    include = ("--remote-gpu-include=weights.bin", "--remote-gpu-include=wanted.pem")
    result = project.pytest("--remote-gpu", *include, "--remote-gpu-exclude=docs/")
    assert result.code == 0, result
    assert "look like credentials: .env, deploy/key" in result.output
    assert "notes holds the account key" in result.output
    assert len(sim.calls("attach")) == 1
    assert not (project.base / "home/.ssh").exists()
    assert not list((project.base / "tmp").glob("remotegpu-*"))


def test_variables_and_secrets(project, sim):
    project.write(
        test_a="""
        import os
        def test_named():
            assert (os.environ["NAMED"], os.environ["GIVEN"]) == ("a 'b' $c", "1,2")
            assert not {"UNNAMED", "VAST_API_KEY", "CONTAINER_API_KEY"} & set(os.environ)
        def test_secret(record_property):
            record_property("token", os.environ["TOKEN"])
            print("token is", os.environ["TOKEN"])
            raise ValueError(os.environ["TOKEN"][::-1] + " " + repr(os.environ["TOKEN"]))
        """
    )
    args = [
        "--remote-gpu-env=NAMED",
        "--remote-gpu-env=GIVEN=1,2",
        "--remote-gpu-secret=TOKEN=s3\\cr3t",
    ]
    install = '--remote-gpu-install=test -n "$TOKEN"'
    result = project.pytest(*SSH, *args, install, "-s", env={"NAMED": "a 'b' $c", "UNNAMED": "1"})
    assert result.totals == {"passed": 1, "failed": 1}, result
    assert "t3rc\\3s '***'" in result.output
    assert "[m0] token is ***" in result.output
    stored = (result.folder / "junit.xml").read_text() + json.dumps(result.report)
    sent = json.dumps([call.body for call in sim.requests]) + sim.instances[0].log
    assert "cr3t" not in result.output + stored + sent


@pytest.mark.parametrize("harm", ["cut", "freeze"])
def test_a_broken_connection_resumes(project, sim, harm):
    held, notes = midway(project)
    run = project.start(*SSH, "--remote-gpu-lease=20s")
    run.wait_for(lambda: reached(held))
    getattr(sim.instances[0].direct, harm)()
    held.touch()
    result = run.finish()
    assert (result.code, result.totals, len(sim.instances)) == (0, {"passed": 5}, 1), result
    assert (notes(), reached(held)) == (["a", "b", "c", "e"], 1)


@pytest.mark.parametrize(
    "variant",
    [
        "late_sshd",
        slow_case("late_ports"),
        slow_case("dead_direct"),
        "key_ignored",
        "drop_mid_copy",
    ],
)
def test_ssh_trouble_that_passes(project, sim, variant):
    project.write(test_a="import os\ndef test_a(): assert os.path.getsize('data') == 600_000")
    (project.path / "data").write_bytes(os.urandom(600_000))
    options = {"nbytes": 300_000} if variant == "drop_mid_copy" else {}
    sim.inject("ssh_trouble", variant=variant, **options)
    result = project.pytest(*SSH)
    assert (result.code, len(sim.instances)) == (0, 1), result


def test_a_host_that_never_lets_us_in_is_replaced(project, sim):
    project.write(passing(1))
    sim.inject("ssh_trouble", variant="key_refused")
    result = project.pytest(*SSH, "--remote-gpu-lease=10s")
    assert (result.code, len(sim.instances), sim.billing()) == (0, 2, []), result


def test_blocked_ssh_falls_back_to_logs(project, sim):
    project.write(passing(2))
    project.push()
    for variant in ("dead_direct", "dead_proxy"):
        sim.inject("ssh_trouble", variant=variant, times=None)
    result = project.pytest("--remote-gpu", "--remote-gpu-lease=6s")
    assert (result.code, result.totals, sim.billing()) == (0, {"passed": 4}, []), result
    assert "goes on over the logs link" in result.output


def test_without_ssh_only_pushed_work_falls_back(project, sim):
    project.write(passing(1))
    project.push()
    tools = project.base / "tools"
    tools.mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    without_ssh = {"PATH": f"{SCRIPTS}:{tools}"}
    result = project.pytest("--remote-gpu", env=without_ssh)
    assert (result.code, "Using the logs link" in result.output) == (0, True), result
    project.write(test_new="")
    result = project.pytest("--remote-gpu", env=without_ssh)
    assert (result.code, len(sim.instances)) == (4, 1), result


@pytest.mark.parametrize("fate", ["vanish", slow_case("restart"), slow_case("refuse_logins")])
def test_only_unfinished_tests_go_elsewhere(project, sim, fate):
    held, notes = midway(project)
    run = project.start(*SSH, "-v", "--remote-gpu-lease=12s")
    run.wait_for(lambda: reached(held) and "test_c PASSED" in run.output)
    instance = sim.instances[0]
    if fate == "refuse_logins":
        instance.refuse_logins()
        instance.direct.cut()
    else:
        getattr(sim, fate)(instance)
    run.wait_for(lambda: reached(held) == 2)
    held.touch()
    result = run.finish()
    assert (result.code, result.totals, len(sim.instances)) == (0, {"passed": 5}, 2), result
    assert (notes(), sim.billing()) == (["a", "b", "c", "e"], [])


def test_a_test_that_takes_down_two_machines(project, sim):
    never = project.base / "never"
    project.write(test_a=f"def test_a(): pass\ndef test_b(): {gate(never)}\ndef test_c(): pass")
    run = project.start(*SSH, "-v")
    for number in (0, 1):
        run.wait_for(lambda number=number: reached(never) > number and "PASSED" in run.output)
        sim.vanish(sim.instances[number])
    result = run.finish()
    assert (result.code, [*result.outcomes.values()]) == (1, ["passed", "failed", "passed"]), result
    assert "took down two machines" in result.output
    assert reached(never) == 2


def test_a_machine_with_nothing_left_goes_at_once(project, sim):
    held = project.base / "held"
    project.write(test_a=f"def test_a(): {gate(held)}", test_b="def test_b(): pass")
    run = project.start(*SSH, "--remote-gpu-shards=2")
    run.wait_for(lambda: reached(held) and len(sim.instances) == 2 and len(sim.billing()) == 1)
    held.touch()
    assert run.finish().totals == {"passed": 2}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("b'garbage\\n'", "not a record"),
        slow_case("b'x' * 20_000_000", "size limit"),
        slow_case(
            "b''.join(record(t='pass', w=0, i=2, ms=[0, 0, 0]) for _ in 'twice')",
            "not its own",
        ),
        ("record(t='artifact', path='../../x', offset=0, data='')", "outside its folder"),
        ("record(t='end')", "its end"),
    ],
    ids=["garbage", "flood", "repeat", "escape", "early_end"],
)
def test_a_machine_that_misbehaves_is_replaced(project, sim, line, reason):
    """The first machine's test writes into the agent's journal, as a host's owner could."""
    source, notes = tally(project)
    project.write(
        test_a=f"""{source}
import json, os, time
from remotegpu_agent.protocol.journal import encode_line
journal = os.environ["REMOTE_GPU_AGENT"] + "/journal"
def record(numbers=[], **fields):
    numbers.append(numbers[-1] + 1 if numbers else open(journal, "rb").read().count(b"\\n") + 1)
    return encode_line(numbers[-1], json.dumps(fields).encode())
def test_a():
    note("a")
    if os.path.getsize({str(project.base / "tally")!r}) == 2:
        with open(journal, "ab") as file: file.write({line})
        while True: print("x" * 100_000); time.sleep(0.01)
def test_b(): assert 0
def test_c(): pass
"""
    )
    result = project.pytest(*SSH, "-s")
    assert (result.code, result.totals) == (1, {"passed": 2, "failed": 1}), result
    assert reason in result.report["machines"][0]["fate"]
    assert (notes(), sim.billing()) == (["a", "a"], [])


def test_a_version_from_git_tags_without_a_repository(project, sim):
    backend = """
        import os, setuptools
        # Stands in for setuptools_scm, which reads this variable when there is no repository.
        setuptools.setup(version=os.environ["SETUPTOOLS_SCM_PRETEND_VERSION_FOR_MY_LIB"])
    """
    check = "import importlib.metadata as m\ndef test_a(): assert m.version('my-lib') == '1.4.0'"
    pyproject = '[project]\nname = "my-lib"\ndynamic = ["version"]'
    project.write({"pyproject.toml": pyproject, "tests/test_a.py": check}, setup=backend, my_lib="")
    project.commit()
    project.git("tag", "v1.4.0")
    result = project.pytest(*SSH, "--remote-gpu-exclude=.git/")
    assert result.code == 0, result
