"""`--pdb`, `--trace` and `breakpoint()`, on a real pseudo-terminal and through pipes."""

import re
import signal
import sys

import pytest

from tests.harness import LOCAL, LOGS, SSH, steady, wait_until
from tests.providers.batch import aim
from tests.simulators.runpod import RunpodSimulator
from tests.terminal import CTRL_C, CTRL_D, LEFT, UP, Terminal

slow = pytest.mark.slow
REMOTE = (*SSH, "--remote-gpu-check=")
PROMPT = "(Pdb) "
FAILS = """
    def test_first(): pass
    def test_fails():
        print("said earlier")
        tensor = [6, 7]
        assert sum(tensor) == 42
    def test_last(): pass
"""
BREAKS = """
    def test_first(): pass
    def test_breaks():
        tensor = [6, 7]
        breakpoint()
        print("captured again")
        assert tensor == [6, 7]
    def test_last(): pass
"""


def piped(project, commands, *args):
    script = 'text=$1; shift; printf %s "$text" | "$@"'
    return project.spawn(
        "sh", "-c", script, "sh", commands, "pytest", *project.load, *args
    ).finish()


def test_a_prompt_at_the_failing_frame(project, sim):
    project.write(test_it=FAILS)
    terminal = Terminal(project, *REMOTE, "--pdb", "--remote-gpu-secret=TOKEN=hush-hush")
    shown = terminal.expect(PROMPT)
    assert re.search(r"Debugging on m0 \(RTX \d+, \$0\.\d+/h\)\. The `timeout` ends this", shown)
    for words in (
        "test_it.py .",
        "said earlier",
        "assert 13 == 42",
        f"{project.path}/test_it.py(5)",
    ):
        assert words in shown
    assert terminal.ask("p tensor[0] * 7") == f"42\n{PROMPT}"
    assert terminal.ask(f"{UP}{LEFT}1") == f"102\n{PROMPT}"
    assert terminal.ask("import os; os.environ['REMOTE_GPU_SHARD']") == f"'0'\n{PROMPT}"
    assert "from C" in terminal.ask("os.system('echo from C')")
    assert "***" in terminal.ask("os.environ['TOKEN']")

    assert r"\x1b]0;title\x07\x1b[6n" in terminal.ask(r"print('\033]0;title\a\033[6n')")
    terminal.press(r"print('\033[2J', end='')" + "\r")
    terminal.expect(r"\x1b[2J" + PROMPT)
    assert not re.search(r"\x1b(\]|\[6n|\[2J)", terminal.raw)
    key = project.environment["VAST_API_KEY"]
    assert "holds the account key" in terminal.ask(f"key = {key!r}")
    assert "NameError" in terminal.ask("key")

    terminal.press("half a line")
    terminal.expect("half a line")
    terminal.press(CTRL_C)
    assert "--KeyboardInterrupt--" in terminal.expect(PROMPT)
    terminal.press("print(6 * 111); __import__('time').sleep(999)\r")
    terminal.expect("666")
    terminal.press(CTRL_C)
    assert "KeyboardInterrupt" in terminal.expect(PROMPT)

    terminal.press("c\r")
    assert terminal.finish() == 1
    assert "1 failed, 2 passed" in terminal.text
    assert terminal.text.count("PDB continue") == 1
    assert "all destroyed" in terminal.text


def test_the_test_timeout_pauses_and_other_results_wait(project):
    done = project.base / "done"
    project.write(
        test_a="import time\ndef test_hangs_later():\n breakpoint()\n time.sleep(999)",
        test_b=f"""
        def test_meanwhile(): pass
        def test_also_breaks(): open({str(done)!r}, "w"); breakpoint()
        """,
    )
    terminal = Terminal(project, *LOCAL, "-v", "-n2", "--remote-gpu-test-timeout=3")
    first = terminal.expect(PROMPT)
    wait_until(done.exists)
    # Longer than the limit, for this test and for the one that waits its turn.
    assert terminal.ask("__import__('time').sleep(4)") == PROMPT
    terminal.press("c\r")
    second = terminal.expect(PROMPT)
    # From Python 3.13, pdb stops on the line of `breakpoint()` rather than after it.
    place = "test_a.py(3)" if sys.version_info >= (3, 13) else "test_a.py(4)"
    assert (place in first) != (place in second)
    terminal.press("c\r")
    assert terminal.finish() == 1
    assert "1 failed, 2 passed" in terminal.text
    assert "hit the test-timeout of 3 s" in terminal.text


@pytest.mark.parametrize(
    ("source", "args", "commands"),
    [
        (FAILS, ["--pdb"], "p tensor\nc\n"),
        (BREAKS, [], "p tensor\nn\nb 6\nc\ntensor.clear()\nc\n"),
        pytest.param(FAILS, ["--pdb"], "p tensor\nq\n", marks=slow),
        pytest.param(FAILS, ["--pdb", "-x"], "p tensor\nc\n", marks=slow),
        pytest.param(FAILS, ["--trace"], "c\nn\nn\np tensor\nc\nn\nc\n", marks=slow),
        pytest.param(BREAKS, [], "p tensor\n", marks=slow),
        pytest.param(BREAKS, [], "interact\ntensor", marks=slow),
        pytest.param("tensor = [6, 7]\n1 / 0", ["--pdb"], "p tensor\nc\n", marks=slow),
        pytest.param(
            "tensor = [6, 7]\nbreakpoint()" + FAILS.replace("\n    ", "\n"),
            [],
            "p tensor\nc\n",
            marks=slow,
        ),
    ],
    ids=["pdb", "breakpoint", "quit", "-x", "trace", "end", "interact", "error", "import"],
)
def test_piped_commands_work_as_in_plain_pytest(project, source, args, commands):
    project.write(test_it=source)
    plain, remote = (piped(project, commands, *where, *args) for where in ((), LOCAL))

    def seen(result):
        lines = steady(result.output).splitlines()
        return result.code, [each for each in lines if re.match(r"\(Pdb|> /|-> |>>>|= \d", each)]

    assert seen(remote) == seen(plain), remote
    assert "[6, 7]" in remote.output


@slow
def test_over_http(project, image, monkeypatch):
    project.write(test_it=BREAKS)
    with RunpodSimulator(project.base / "runpod", image) as simulator:
        aim(simulator, "runpod", project, monkeypatch)
        terminal = Terminal(
            project,
            "--remote-gpu",
            "--remote-gpu-provider=runpod",
            "--remote-gpu-check=",
            "--remote-gpu-install=",
        )
        terminal.expect(PROMPT)
        assert terminal.ask("tensor") == f"[6, 7]\n{PROMPT}"
        terminal.press("c\r")
        assert (terminal.finish(), simulator.billing()) == (0, []), terminal.text


@slow
def test_a_debugger_class_of_the_projects(project):
    own = "import pdb\nclass Own(pdb.Pdb):\n def do_hello(self, _): print('hello there')"
    project.write({".pdbrc": "alias both p tensor * 2"}, test_it=FAILS, own=own)
    result = piped(project, "hello\nboth\nc\n", *LOCAL, "--pdb", "--pdbcls=own:Own")
    assert "(Pdb) hello there\n(Pdb) [6, 7, 6, 7]" in result.output, result


@slow
def test_a_silent_pipe_is_not_waited_for(project):
    project.write(test_it=BREAKS)
    script = 'mkfifo ../silent; exec "$@" <> ../silent'
    result = project.spawn("sh", "-c", script, "sh", "pytest", *project.load, *LOCAL).finish()
    assert "has no terminal and no input" in result.output
    assert result.code == project.pytest().code != 0


def test_without_a_terminal(project):
    project.write(test_it=BREAKS)
    refused = project.local("--trace")
    assert (refused.code, "--trace needs a terminal" in refused.output) == (4, True), refused
    result = project.local()
    assert "has no terminal and no input" in result.output
    assert result.code == project.pytest().code != 0


@slow
def test_on_the_logs_link(project, sim):
    project.write(test_it=BREAKS)
    project.push()
    refused = piped(project, "c\n", *LOGS, "--pdb")
    assert (refused.code, sim.instances) == (4, []), refused
    assert "--pdb needs a live link" in refused.output
    result = project.pytest(*LOGS)
    assert (result.code != 0, "To get a prompt, use a live link" in result.output) == (
        True,
        True,
    ), result


@slow
def test_the_prompt_warns_and_ends_with_the_money(project, sim):
    project.write(test_it=BREAKS)
    terminal = Terminal(project, *REMOTE, "--remote-gpu-budget=0.033", "--remote-gpu-lease=12s")
    terminal.expect(PROMPT)
    terminal.press("p ten")
    assert "The `budget` of $0.033" in terminal.expect("ends this run in 1")
    terminal.expect("p ten")
    assert "[6, 7]" in terminal.ask("sor")
    assert terminal.finish() == 3
    assert "The debugger has ended with its machine" in terminal.text
    assert "all destroyed" in terminal.text


@pytest.mark.parametrize("how", ["ctrl-c", *(pytest.param(h, marks=slow) for h in ("term", "d"))])
def test_ways_out(project, how):
    project.write(test_it=FAILS)
    terminal = Terminal(project, *LOCAL, "--pdb")
    terminal.expect(PROMPT)
    if how == "ctrl-c":
        for words in ("--KeyboardInterrupt--", "One more Ctrl-C ends the run"):
            terminal.press(CTRL_C)
            assert words in terminal.expect(PROMPT)
        terminal.press(CTRL_C)
    elif how == "term":
        terminal.process.send_signal(signal.SIGTERM)
    else:
        terminal.press(CTRL_D)
    assert terminal.finish() == 2, terminal.text


@slow
def test_a_crash_at_the_prompt_fails_only_that_test(project):
    project.write(test_it=BREAKS)
    terminal = Terminal(project, *LOCAL, "-s", "--remote-gpu-isolate=file")
    terminal.expect(PROMPT)
    assert "[6, 7]" in terminal.ask("tensor")
    terminal.press("__import__('os').abort()\r")
    assert terminal.finish() == 1
    assert "1 failed, 2 passed" in terminal.text
