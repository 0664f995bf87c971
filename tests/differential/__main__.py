import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.differential.compare import differences
from tests.differential.generate import generate

parser = argparse.ArgumentParser("python -m tests.differential")
parser.add_argument("first", type=int)
parser.add_argument("last", type=int, nargs="?", help="the seed after the last")
parser.add_argument("--python", default=sys.executable, help="of another installation")
parser.add_argument("--jobs", type=int, default=2)
options = parser.parse_args()


def compare(seed):
    with tempfile.TemporaryDirectory() as folder:
        code, found = differences(seed, Path(folder, "run"), options.python)
    for text, output in found:
        print(f"seed {seed}, {text}" + ("" if options.last else f"\n{output}"), flush=True)
    return code, bool(found)


if not options.last:
    made = generate(options.first)
    for name, text in made.files.items():
        print(f"--- {name}\n{text}")
    print(made.args, made.split, sorted(made.traits))
with ThreadPoolExecutor(options.jobs) as pool:
    seeds = range(options.first, options.last or options.first + 1)
    codes, differ = zip(*pool.map(compare, seeds), strict=True)
print(f"{sum(differ)} of {len(seeds)} projects differ. Plain exit codes: {dict(Counter(codes))}")
sys.exit(any(differ))
