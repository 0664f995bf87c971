"""The benchmarks that run real processes: on `local`, and on the Vast simulator over SSH."""

import contextlib
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial

from benchmarks.timing import table
from scripts.suites import download
from tests.harness import LOCAL
from tests.simulators.vast import Image, VastSimulator, make_offer

TWO_WORKERS = (*LOCAL, "--remote-gpu-shards=1", "--remote-gpu-workers=2")
SLEEP_S = 160


@contextlib.contextmanager
def simulated_vast(bench):
    offers = [make_offer(number) for number in range(1, 40)]
    with VastSimulator(bench.folder / "vast", Image(bench.folder / "images"), offers) as simulator:
        before = dict(bench.project.environment)
        bench.project.environment.update(simulator.env(), REMOTE_GPU_POLL="0.2")
        bench.project.environment["PATH"] += f":{before['PATH']}"
        yield simulator
        bench.project.environment = before


def _forget(bench):
    shutil.rmtree(bench.project.path / ".pytest_cache", ignore_errors=True)


def _first_run(bench, tests, args, **options):
    _forget(bench)
    return bench.time(tests, args, **options)


def _against_xdist(figures):
    xdist = figures["xdist"].seconds
    rows = [[n, f"{f.seconds:.1f} s", f"{f.seconds / xdist:.2f}"] for n, f in figures.items()]
    return table(["Runner", "Time", "x xdist"], rows)


def _trivial(files, tests):
    cases = f"@pytest.mark.parametrize('n', range({tests // files}))"
    body = f"import pytest\n{cases}\ndef test_it(n): pass"
    return {f"{files}x{tests}/test_{number:04d}.py": body for number in range(files)}


def _with_torch():
    body = "import torch\ndef test_it(): assert torch.ones(3).sum() == 3"
    return {f"with_torch/test_{number:02d}.py": body for number in range(40)}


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

    shards = (*LOCAL, "--remote-gpu-shards=8")
    workers = (*LOCAL, "--remote-gpu-shards=1", "-n8")
    figures = bench.side_by_side(
        {
            "xdist": lambda: bench.time(tests, ["-n8"]),
            "pytest-split, durations": split("--durations-path=durations.json"),
            "8 shards, no history": lambda: _first_run(bench, tests, shards),
            "8 workers, history": lambda: bench.time(tests, workers),
        }
    )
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
    bench.project.write(_with_torch())
    runners = {"xdist": ["-n2"], "remotegpu": TWO_WORKERS}
    yield _against_xdist(
        bench.side_by_side({n: lambda a=a: bench.time(40, a) for n, a in runners.items()})
    )


def crashes(bench):
    """The same, and in every other file a test that kills its process."""
    files = _with_torch()
    for name in [*files][::2]:
        files[name] += "\ndef test_crash(): import os; os.kill(os.getpid(), 9)"
    bench.project.write(files)
    # By default xdist gives up after 8 crashes.
    runners = {"xdist": ["-n2", "--max-worker-restart=20"], "remotegpu": TWO_WORKERS}
    yield _against_xdist(
        bench.side_by_side(
            {n: lambda a=a: bench.time(40, a, failed=20) for n, a in runners.items()}
        )
    )


def isolate_file(bench):
    """A process for each file, beside the last release, whose default that was."""
    suites = {
        "10,000 trivial tests in 100 files": (_trivial(100, 10_000), 10_000),
        "40 files that import torch": (_with_torch(), 40),
    }
    rows = []
    for name, (files, tests) in suites.items():
        bench.project.write(files)
        args = [*TWO_WORKERS, "--remote-gpu-isolate=file", os.path.dirname(next(iter(files)))]
        before, now = bench.side_by_side(
            {
                "released": partial(_first_run, bench, tests, args, env=bench.released),
                "now": partial(_first_run, bench, tests, args),
            }
        ).values()
        ratio = now.seconds / before.seconds
        rows.append([name, f"{before.seconds:.1f} s", f"{now.seconds:.1f} s", f"{ratio:.2f}"])
    yield table(["Suite", "Released", "Now", "Ratio"], rows)


def more_itertools(bench):
    download("more-itertools", bench.project)
    listing = bench.start("--collect-only", "-q").finish().output
    tests = int(re.search(r"(\d+) tests collected", listing)[1])

    contenders = {
        "xdist": lambda: bench.time(tests, ["-n2"]),
        "remotegpu, no history": lambda: _first_run(bench, tests, TWO_WORKERS),
        "remotegpu, history": lambda: bench.time(tests, TWO_WORKERS),
    }
    yield _against_xdist(bench.side_by_side(contenders))


def large(bench):
    """100,000 trivial tests in 1,000 files."""
    tests = 100_000
    bench.project.write(_trivial(1000, tests))
    runners = {"xdist": ["-n2"], "remotegpu": TWO_WORKERS}
    figures = bench.side_by_side(
        {n: partial(_first_run, bench, tests, a) for n, a in runners.items()}
    )
    xdist = figures["xdist"]
    rows = [
        [
            *(name, f"{f.seconds:.1f} s", f"{f.seconds / xdist.seconds:.2f}"),
            *(f"{f.megabytes:.0f} MB", f"{f.megabytes / xdist.megabytes:.2f}"),
        ]
        for name, f in figures.items()
    ]
    yield table(["Runner", "Time", "x xdist", "Memory", "x xdist"], rows)


def larger(bench):
    """300,000 trivial tests in 3,000 files, to see that time and memory grow in proportion."""
    bench.project.write(_trivial(3000, 300_000))
    (figure,) = bench.side_by_side({"": partial(_first_run, bench, 300_000, TWO_WORKERS)}).values()
    yield f"{figure.seconds:.1f} s and {figure.megabytes:.0f} MB."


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


BENCHMARKS = {
    each.__name__.replace("_", "-"): each
    for each in (
        skewed,
        trivial,
        torch,
        crashes,
        isolate_file,
        more_itertools,
        large,
        larger,
        switched_off,
    )
}
