"""A crash costs one test, and a stop stops every machine."""

import pytest

from tests.harness import LOCAL, gate, is_running, reached, wait_until

THREE = """
import os, signal, sys
def test_first(): pass
def test_second():
    print("last words", file=sys.stderr)
    {}
def test_third(): pass
"""


@pytest.mark.parametrize(
    ("death", "told"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
        ("os._exit(0)", "exited with code 0"),
    ],
)
def test_a_crash_fails_that_test_alone(project, remote, death, told):
    project.write(test_a=THREE.format(death))
    result = remote()
    assert (result.code, [*result.outcomes.values()]) == (1, ["passed", "failed", "passed"]), result
    assert told in result.output
    assert "last words" in result.output
    assert len(result.cases) == 3


@pytest.mark.parametrize("isolate", ["file", "none"])
def test_a_crash_among_random_ids(project, remote, isolate):
    project.write(
        test_a="""
        import os, pytest, random
        @pytest.mark.parametrize("case", enumerate(random.sample(range(10**9), 4)), ids=repr)
        def test_a(case): case[0] == 1 and os._exit(1)
        """
    )
    result = remote(f"--remote-gpu-isolate={isolate}")
    assert [*result.outcomes.values()] == ["passed", "failed", "passed", "passed"], result


def test_a_crash_on_import_is_one_collection_error(project, remote):
    project.write(test_a="import os; os.kill(os.getpid(), 11)", test_b="def test_b(): pass")
    result = remote()
    assert (result.code, result.outcomes) == (2, {"test_a.py": "error"}), result
    assert "SIGSEGV" in result.output
    assert len(result.report["machines"]) == 1


def test_a_crash_in_an_exit_handler(project, remote):
    project.write(
        test_a="import atexit, os\natexit.register(os.kill, os.getpid(), 11)\ndef test_a(): 0"
    )
    result = remote()
    assert result.code == 1, result
    assert result.outcomes == {"test_a.py::test_a": "passed", "test_a.py": "error"}
    assert "SIGSEGV after its last test" in result.output


def test_a_process_that_lingers_is_killed(project):
    pids = project.base / "pids"
    project.write(
        test_a=f"""
        import os, subprocess, threading
        def test_a():
            threading.Thread(target=threading.Event().wait).start()
            child = subprocess.Popen(["sleep", "600"])
            detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
            with open({str(pids)!r}, "w") as file:
                print(os.getpid(), child.pid, detached.pid, file=file)
        """
    )
    result = project.local()
    assert (result.code, result.totals) == (0, {"passed": 1}), result
    assert "still alive 10 s after its last test" in result.output
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


def test_a_test_cannot_fake_the_sentinel(project, remote):
    project.write(
        test_a=r"""
        import os, zlib
        def encode_line(number, body):
            return b"%d %08x %s\n" % (number, zlib.crc32(body, number), body)
        def test_a():
            records = [b'{"t":"pass","w":0,"i":0,"ms":[0,0,0]}', b'{"t":"end"}']
            for number in range(1, 30):
                os.write(1, encode_line(number, records[number % 2]))
                text = f"0 {number} AAAA"
                print(f"RGPU1 {zlib.crc32(text.encode()):08x} {text}")
            print("\x1b]52;c;AAAA\x07\n  ::error::forged\nand ##[error]forged")
            assert 0
        """
    )
    result = remote("-s", "--tb=no")
    assert (result.code, result.totals) == (1, {"failed": 1}), result
    assert "[m0] RGPU1" in result.output
    assert not any(raw in result.output for raw in ("\x1b", "\x07", "::error", "##["))


def test_exitfirst_stops_every_machine(project):
    never, ended = project.base / "never", project.base / "torn down"
    project.write(
        test_slow=f"""
        import pytest
        @pytest.fixture(scope="session", autouse=True)
        def server():
            yield
            open({str(ended)!r}, "w").close()
        def test_running(): {gate(never)}
        def test_next(): {gate(never)}
        """,
        test_fails=f"def test_fails(): {gate(f'{never}.reached')}; assert 0",
    )
    result = project.local("-x", "--remote-gpu-shards=2")
    assert (result.code, result.outcomes) == (1, {"test_fails.py::test_fails": "failed"}), result
    assert "stopping after 1 failures" in result.output
    assert reached(never) == 1
    assert ended.exists()


def test_results_and_output_appear_as_they_happen(project):
    held = project.base / "held"
    project.write(
        test_a=f"""
        import logging
        def test_first(): pass
        def test_second():
            print("printed"); logging.warning("logged")
            {gate(held)}
        """
    )
    run = project.start(*LOCAL, "-v", "-s", "--log-cli-level=INFO")
    run.wait_for(lambda: "logged" in run.output)
    assert "test_first PASSED" in run.output
    assert "\n[m0] printed\n" in run.output
    assert "\n[m0] WARNING " in run.output
    held.touch()
    assert run.finish().code == 0


def test_the_timeout_ends_the_run(project):
    project.write(test_a=f"def test_a(): {gate(project.base / 'never')}")
    result = project.local("--remote-gpu-timeout=3s")
    assert (result.code, result.totals) == (3, {"error": 1}), result
    assert "the timeout of 3s is used up" in result.output


def test_killing_the_controller_leaves_no_process(project):
    pid = project.base / "pid"
    note = f"import os; open({str(pid)!r}, 'w').write(str(os.getpid()))"
    project.write(test_a=f"def test_a(): {note}; {gate(project.base / 'never')}")
    run = project.start(*LOCAL)
    run.wait_for(lambda: reached(project.base / "never"))
    run.process.kill()
    wait_until(lambda: not is_running(pid.read_text()))
    wait_until(lambda: not list((project.base / "tmp").glob("remotegpu-v1-*")))


def test_huge_output_keeps_its_head_and_tail(project):
    project.write(test_a="def test_a():\n print('HEAD', 'x' * 30_000_000, 'TAIL')\n assert 0")
    result = project.local()
    assert result.code == 1
    assert all(word in result.output for word in ("HEAD xxx", "characters cut", "xxx TAIL"))
    assert len(result.output) < 600_000
