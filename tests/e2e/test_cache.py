"""The `cache` setting, on new simulated machines for each run, with a real compiler and ccache."""

import re
import sys

import pytest

from tests.harness import LOGS, SSH
from tests.simulators.processes import write_script

PLAIN = (*SSH, "--remote-gpu-check=", "--remote-gpu-install=")
# It counts the compilers that really run: ccache calls the driver, but not these, on a hit.
COUNTING_ASSEMBLER = '#!/bin/sh\necho >> {log}\nexec /usr/bin/as "$@"\n'
# Passes a stream on, and breaks the connection where some text first comes.
CUT_ONCE = """
import os, sys
ssh, marker, text = sys.argv[1:]
while data := os.read(0, 1 << 16):
    if text.encode() in data and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(int(ssh), 9)
        break
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
"""
KERNEL_TEST = """
import os, pathlib, pytest
@pytest.mark.parametrize("folder", [os.environ["TRITON_CACHE_DIR"], "~/weights"], ids=["t", "w"])
def test_it(folder, record_property):
    folder = pathlib.Path(folder).expanduser()
    record_property("warm", int((folder / "a/kernel").exists()))
    assert not (folder / "a/lock").exists() and not (folder / "login").exists()
    if not (folder / "a/kernel").exists():
        (folder / "a").mkdir(parents=True)
        (folder / "a/kernel").write_bytes(bytes(range(256)) * 1000)
        (folder / "a/lock").touch()
        (folder / "login").write_text(os.environ["TOKEN"])
    assert (folder / "a/kernel").read_bytes() == bytes(range(256)) * 1000
"""


def packs(project):
    return sorted((project.base / "home/.cache/remotegpu/caches").glob("*/*/*/*.pack"))


def test_kernels_and_a_folder_reach_the_next_run_unless_damaged(project, sim):
    project.write(test_it=KERNEL_TEST)

    def run():
        options = ("--remote-gpu-cache=compile,~/weights", "--remote-gpu-secret=TOKEN=hush-hush")
        result = project.pytest(*PLAIN, *options)
        assert result.code == 0, result
        return [test["numbers"]["warm"] for test in result.tests.values()], result.output

    warm, output = run()
    assert warm == [0, 0]
    assert re.search(r"The cache had nothing to send and stored \d+ kB", output)
    warm, output = run()
    assert warm == [1, 1]
    assert "and stored nothing new." in output

    for pack in packs(project):
        pack.write_bytes(pack.read_bytes()[:100] + b"rot" + pack.read_bytes()[103:])
    warm, output = run()
    assert warm == [0, 0]
    assert "Part of the cache was damaged, so 1 machine started without it." in output
    assert len(packs(project)) == 2


def test_one_machine_builds_and_an_edited_header_is_never_stale(project, sim):
    log = project.base / "compiles"
    project.write(
        {
            "tools/as": COUNTING_ASSEMBLER.format(log=log),
            "answer.c": '#include "answer.h"\nint answer(void) { return ANSWER; }\n',
            "other.c": "int other(void) { return 0; }\n",
        },
        test_it="""
        import ctypes, os, pytest, time
        @pytest.mark.parametrize("n", range(2))
        def test_it(n):
            assert ctypes.CDLL("./answer.so").answer() == int(os.environ["WANTED"])
        """,
    )
    (project.path / "tools/as").chmod(0o755)
    # Both machines are at the compiler before either goes on.
    meet = f"echo >> {log}.met; until [ $(wc -l < {log}.met) -ge 2 ]; do sleep 0.05; done"
    compile_all = "for f in *.c; do PATH=$PWD/tools:$PATH cc -fPIC -c $f; done"
    build = f"--remote-gpu-build={meet}; {compile_all}; cc -shared *.o -o answer.so"

    def compiles(answer, shards):
        log.write_text("")
        project.write({"answer.h": f"#define ANSWER {answer}\n"})
        options = (f"--remote-gpu-shards={shards}", f"--remote-gpu-env=WANTED={answer}")
        result = project.pytest(*PLAIN, "--remote-gpu-cache=build", build, *options)
        assert result.totals == {"passed": 2}, result
        return len(log.read_text())

    assert compiles(1, shards=2) == 2
    assert compiles(2, shards=1) == 1


@pytest.mark.slow
def test_a_lost_request_and_a_lost_reply_are_repeated(project, sim):
    project.write(
        test_it="""
        import pathlib
        def test_it(record_property):
            path = pathlib.Path("~/data/blob").expanduser()
            record_property("warm", int(path.parent.exists()))
            if not path.parent.exists():
                path.parent.mkdir()
                path.write_text("content")
            assert path.read_text() == "content"
        """
    )
    tools, path = project.base / "cutting", project.environment["PATH"]
    tools.mkdir()
    (tools / "cut.py").write_text(CUT_ONCE)
    cut = f"{sys.executable} {tools}/cut.py $$ {tools}"
    request, reply = f"""{cut}/request '"ask":"put"'""", f"""{cut}/reply '"packs":'"""
    write_script(
        tools / "ssh", f'#!/bin/bash\nPATH={path}\nexec ssh "$@" < <({reply}) > >({request})\n'
    )
    for warm in (0, 1):
        result = project.pytest(
            *PLAIN, "--remote-gpu-cache=~/data", env={"PATH": f"{tools}:{path}"}
        )
        assert result.tests["test_it"]["numbers"] == {"warm": warm}, result
    assert {"request", "reply"} <= {each.name for each in tools.iterdir()}


@pytest.mark.slow
def test_files_arrive_while_the_install_runs(project, sim):
    project.write(test_it="def test_it(): assert open('data/blob').read() == 'content'")
    options = (*PLAIN, "--remote-gpu-cache=./data")
    fill = "mkdir data; printf content > data/blob"
    assert project.pytest(*options, f"--remote-gpu-build={fill}").code == 0
    wait = "until find ~ -path '*/arriving-*' -type f | grep -q .; do sleep 0.1; done"
    result = project.pytest(*options, f"--remote-gpu-install={wait}")
    assert result.totals == {"passed": 1}, result


@pytest.mark.slow
def test_half_a_download_is_not_stored(project, sim):
    project.write(
        test_it="""
        import os
        def test_it():
            os.mkdir("data")
            os.close(os.open("data/weights", os.O_CREAT))
            os._exit(1)
        """
    )
    result = project.pytest(*PLAIN, "--remote-gpu-cache=./data")
    assert "A folder was not stored from 1 machine" in result.output
    assert not packs(project)


@pytest.mark.slow
def test_a_kept_machine_is_never_stale(project, sim):
    project.write(
        {"answer.c": '#include "answer.h"\nint answer(void) { return ANSWER; }\n'},
        test_it="""
        import ctypes, os, pathlib
        def test_it(record_property):
            # As CuPy does, this takes a kernel that exists to be current.
            kernel = pathlib.Path(os.environ.get("CUPY_CACHE_DIR", "."), "kernel")
            record_property("warm", int(kernel.exists()))
            if not kernel.exists():
                kernel.write_text(open("answer.h").read().split()[-1])
            assert ctypes.CDLL("./answer.so").answer() == int(kernel.read_text())
            assert kernel.read_text() == os.environ["WANTED"]
        """,
    )
    build = "--remote-gpu-build=cc -fPIC -c answer.c && cc -shared answer.o -o answer.so"
    for answer, parts, warm in [
        (1, "compile,build", 0),
        (1, "compile,build", 1),
        (2, "compile,build", 0),
        (1, "compile,build", 1),
        (3, "none", 0),
    ]:
        project.write({"answer.h": f"#define ANSWER {answer}\n"})
        options = (f"--remote-gpu-cache={parts}", f"--remote-gpu-env=WANTED={answer}")
        result = project.pytest(*PLAIN, "--remote-gpu-keep=10m", build, *options)
        assert result.code == 0, result
        assert result.tests["test_it"]["numbers"] == {"warm": warm}
    assert len(sim.instances) == 1


def test_the_logs_link_is_refused_before_renting(project, sim):
    project.write(test_it="def test_it(): pass")
    project.push()
    result = project.pytest(*LOGS, "--remote-gpu-cache=compile")
    assert result.code == 4
    assert "`cache` needs a live link" in result.output
    assert not sim.instances
