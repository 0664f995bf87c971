import sys
import time
from collections import Counter

from tests.simulators.virtual.invariants import check

first, last = int(sys.argv[1]), int(sys.argv[-1]) + (len(sys.argv) == 2)
began, endings = time.monotonic(), Counter()
for seed in range(first, last):
    endings[check(seed).ending] += 1
print(f"{last - first} schedules held in {time.monotonic() - began:.0f} s: {dict(endings)}")
