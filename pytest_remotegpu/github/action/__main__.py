"""`python -m pytest_remotegpu.github.action STEP`"""

import sys

from .bisect import bisect
from .caches import recover
from .check import check
from .finish import finish
from .prepare import prepare
from .run import run, sweep

STEPS = {step.__name__: step for step in (check, prepare, recover, run, bisect, finish, sweep)}

if __name__ == "__main__":
    sys.exit(STEPS[sys.argv[1]]())
