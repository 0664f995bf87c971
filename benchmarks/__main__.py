"""Measures the plugin beside its peers, and prints Markdown. See docs/performance.md."""

import argparse
import os
import platform
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks import cache, fleet, processes
from benchmarks.kept import kept
from benchmarks.slowdowns import slowdowns
from benchmarks.timing import Bench
from benchmarks.upload import upload

ON_A_BENCH = {
    **processes.BENCHMARKS,
    **cache.BENCHMARKS,
    "kept": kept,
    "upload": upload,
    "slowdowns": slowdowns,
}


def main():
    names = [*ON_A_BENCH, "fleet"]
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=3, help="of each; the median counts")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    packages = ("pytest", "pytest-xdist", "pytest-split", "torch")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {versions}", flush=True)
    for name in options.names or names:
        print(f"\n### {name}\n", flush=True)
        if name == "fleet":
            print(fleet.run())
            continue
        with tempfile.TemporaryDirectory() as folder:
            for line in ON_A_BENCH[name](Bench(Path(folder), options.rounds)):
                print(line, flush=True)


main()
