"""`python -m pytest_remotegpu.github.action STEP`"""

import sys

from .finish import finish
from .prepare import prepare
from .run import run, sweep

STEPS = {"prepare": prepare, "run": run, "finish": finish, "sweep": sweep}

if __name__ == "__main__":
    sys.exit(STEPS[sys.argv[1]]())
