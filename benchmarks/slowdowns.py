"""How often `remotegpu compare` lists a test as slower, rightly and wrongly."""

import itertools
import json
from collections import Counter

from benchmarks.timing import table

_SOURCE = """
    import os, time, pytest
    def times(n): return 2 if (n, os.environ.get("DOUBLED")) == ({doubled}, "yes") else 1
    @pytest.mark.parametrize("n", range(3))
    def test_sleeps(n): time.sleep((0.1 + 0.2 * n) * times(n))
    @pytest.mark.parametrize("n", range(4))
    def test_computes(n): sum(i * i for i in range(2_000_000 * (n + 1) * times(n)))
    @pytest.mark.parametrize("n", range(30))
    def test_trivial(n): pass
"""
DOUBLED = ("test_0.py::test_sleeps[2]", "test_0.py::test_computes[2]")


def slowdowns(bench):
    project = bench.project
    project.write({f"test_{n}.py": _SOURCE.format(doubled=None if n else 2) for n in range(3)})

    def run(doubled):
        result = project.local("--remote-gpu-shards=2", env={"DOUBLED": doubled})
        assert result.code == 0, result
        return result.folder / "report.json"

    def row(name, pairs):
        listed = Counter()
        for pair in pairs:
            slower = json.loads(project.remotegpu("compare", *pair, "--json").output)["slower"]
            listed.update({each["nodeid"] if each["nodeid"] in DOUBLED else "" for each in slower})
        return [name, *map(str, (len(pairs), *(listed[each] for each in (*DOUBLED, ""))))]

    unchanged = [run("no") for _ in range(4 * bench.rounds)]
    changed = [run("yes") for _ in range(bench.rounds + 1)]
    rows = [
        row("Unchanged", [*itertools.permutations(unchanged, 2)]),
        row("A sleep and a computation doubled", [*itertools.product(unchanged, changed)]),
    ]
    yield table(["Runs", "Comparisons", "That sleep", "That computation", "Any other"], rows)
