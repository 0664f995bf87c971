"""The benchmarks that run real processes: on `local`, and on the Vast simulator over SSH."""

import contextlib
import json
import random
import re
import shutil
import statistics
import subprocess
import sys
import time

from benchmarks.timing import Figure, table
from scripts.suites import download
from tests.harness import LOCAL, SSH
from tests.simulators.vast import Image, VastSimulator, make_offer

TWO_WORKERS = (*LOCAL, "--remote-gpu-shards=1", "--remote-gpu-workers=2")
SLEEP_S = 160


@contextlib.contextmanager
def _simulator(bench):
    offers = [make_offer(number) for number in range(1, 40)]
    with VastSimulator(bench.folder / "vast", Image(bench.folder / "images"), offers) as simulator:
        before = dict(bench.project.environment)
        bench.project.environment.update(simulator.env(), REMOTE_GPU_POLL="0.2")
        bench.project.environment["PATH"] += f":{before['PATH']}"
        yield simulator
        bench.project.environment = before


def _forget(bench):
    shutil.rmtree(bench.project.path / ".pytest_cache", ignore_errors=True)


def _against_xdist(figures):
    xdist = figures["xdist"].seconds
    rows = [[n, f"{f.seconds:.1f} s", f"{f.seconds / xdist:.2f}"] for n, f in figures.items()]
    return table(["Runner", "Time", "x xdist"], rows)


def _trivial(files, tests):
    cases = f"@pytest.mark.parametrize('n', range({tests // files}))"
    body = f"import pytest\n{cases}\ndef test_it(n): pass"
    return {f"{files}x{tests}/test_{number:04d}.py": body for number in range(files)}


def skewed(bench):
    """10 files, one of which holds 80% of the sleeps."""
    rng, durations = random.Random(1), {}
    for number, (tests, share) in enumerate([(320, 0.8), *[(10, 0.2 / 9)] * 9]):
        lengths = [rng.lognormvariate(0, 1) for _ in range(tests)]
        sleeps = [round(each * share * SLEEP_S / sum(lengths), 4) for each in lengths]
        source = (
            f"import pytest, time\nSLEEPS = {sleeps}\n"
            f"@pytest.mark.parametrize('n', range({tests}))\ndef test_it(n): time.sleep(SLEEPS[n])"
        )
        bench.project.write({f"test_{number}.py": source})
        durations.update({f"test_{number}.py::test_it[{n}]": s for n, s in enumerate(sleeps)})
    bench.project.write({"durations.json": json.dumps(durations)})
    tests = len(durations)

    def split(*options):
        groups = [("--splits=8", f"--group={group}", *options) for group in range(1, 9)]
        return lambda: bench.time(tests, *groups)

    def ours(*options, history=True):
        def run():
            if not history:
                _forget(bench)
            return bench.time(tests, options)

        return run

    shards = (*LOCAL, "--remote-gpu-shards=8")
    over_ssh = (*SSH, "--remote-gpu-shards=8")
    with _simulator(bench):
        figures = bench.side_by_side(
            {
                "xdist": lambda: bench.time(tests, ["-n8"]),
                "xdist, worksteal": lambda: bench.time(tests, ["-n8", "--dist=worksteal"]),
                "pytest-split, no durations": split(),
                "pytest-split, durations": split("--durations-path=durations.json"),
                "8 shards, no history": ours(*shards, history=False),
                "8 shards, history": ours(*shards),
                "8 workers, history": ours(*LOCAL, "--remote-gpu-shards=1", "-n8"),
                "8 simulated machines over SSH, no history": ours(*over_ssh),
            }
        )
    files = [[f"test_{number}.py"] for number in range(10)]
    figures["one process per file, once"] = bench.time(tests, *files)
    bound, xdist = SLEEP_S / 8, figures["xdist"].seconds
    rows = [
        [name, f"{f.seconds:.1f} s", f"{f.seconds / bound:.2f}", f"{f.seconds / xdist:.2f}"]
        for name, f in figures.items()
    ]
    yield table(["Runner", "Time", "x bound", "x xdist"], rows)


def trivial(bench):
    """20,000 trivial tests in 100 files, with JUnit."""
    bench.project.write(_trivial(100, 20_000))
    runners = {"xdist": ["-n2"], "plain pytest": [], "remotegpu": TWO_WORKERS}
    contenders = {
        name: lambda args=args: bench.time(20_000, [*args, "--junitxml=junit.xml"])
        for name, args in runners.items()
    }
    yield _against_xdist(bench.side_by_side(contenders))


def torch(bench):
    """40 files that each import torch."""
    body = "import torch\ndef test_it(): assert torch.ones(3).sum() == 3"
    bench.project.write({f"test_{number:02d}.py": body for number in range(40)})
    runners = {
        "xdist": ["-n2"],
        "remotegpu": TWO_WORKERS,
        "remotegpu, isolate=file": [*TWO_WORKERS, "--remote-gpu-isolate=file"],
    }
    figures = bench.side_by_side({n: lambda a=a: bench.time(40, a) for n, a in runners.items()})
    figures["remotegpu, preload=off, once"] = bench.time(
        40, [*TWO_WORKERS, "--remote-gpu-preload=off"]
    )
    yield _against_xdist(figures)


def more_itertools(bench):
    download("more-itertools", bench.project)
    listing = bench.start("--collect-only", "-q").finish().output
    tests = int(re.search(r"(\d+) tests collected", listing)[1])

    def ours():
        _forget(bench)
        return bench.time(tests, TWO_WORKERS)

    contenders = {
        "xdist": lambda: bench.time(tests, ["-n2"]),
        "remotegpu, no history": ours,
        "remotegpu, history": lambda: bench.time(tests, TWO_WORKERS),
    }
    yield _against_xdist(bench.side_by_side(contenders))


def large(bench):
    """10,000 and 100,000 trivial tests, once each."""
    rows = []
    for files, tests in ((1, 10_000), (1, 100_000), (100, 10_000), (1000, 100_000)):
        bench.project.write(_trivial(files, tests))
        row = [f"{tests:,}", f"{files:,}"]
        for args in (["-n2"], TWO_WORKERS, [*TWO_WORKERS, "--remote-gpu-isolate=file"]):
            _forget(bench)
            figure = bench.time(tests, [*args, f"{files}x{tests}"])
            row += [f"{figure.seconds:.1f} s", f"{figure.megabytes:.0f} MB"]
        rows.append(row)
    runners = [text for name in ("xdist", "remotegpu", "isolate=file") for text in (name, "Memory")]
    yield table(["Tests", "Files", *runners], rows)


def switched_off(bench):
    """A run of one test, with the plugin installed and with it blocked."""
    source = (
        "import sys\ndef test_it(): print('\\nmodules:', *{n.split('.')[0] for n in sys.modules})"
    )
    bench.project.write(test_it=source)

    def once(*args):
        began = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-m", "pytest", "-qs", *args],
            cwd=bench.project.path,
            env=bench.project.environment,
            text=True,
        )
        return time.perf_counter() - began, set(re.search("modules: (.*)", output)[1].split())

    pairs = [(once(), once("-p", "no:remotegpu")) for _ in range(40 * bench.rounds)]
    extra = statistics.median(loaded[0] - blocked[0] for loaded, blocked in pairs)
    imported = pairs[0][0][1] - pairs[0][1][1]
    yield f"{1000 * extra:.1f} ms more, as the median of {len(pairs)} pairs of runs."
    yield f"Packages that it adds: {', '.join(sorted(imported))}."


def warm(bench):
    """Edit one of 10 files, and run again on the kept machine."""
    bench.project.write(_trivial(10, 100))
    keep = (*SSH, "--remote-gpu-keep=10m", "--remote-gpu-shards=1", "-v")

    def first_result():
        bench.project.write({"10x100/test_0000.py": f"def test_it(): assert {time.time()}"})
        began, run = time.monotonic(), bench.start(*keep)
        run.wait_for(lambda: " PASSED" in run.output)
        seconds = time.monotonic() - began
        assert run.finish().code == 0
        return Figure(seconds, 0)

    with _simulator(bench) as simulator:
        first_result()
        (figure,) = bench.side_by_side({"": first_result}).values()
        assert len(simulator.instances) == 1
    yield f"First result {figure.seconds:.1f} s after the command."


BENCHMARKS = {
    each.__name__.replace("_", "-"): each
    for each in (skewed, trivial, torch, more_itertools, large, switched_off, warm)
}
