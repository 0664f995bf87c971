"""`python -m pytest_remotegpu.cli.action STEP`"""

import sys

from .finish import finish
from .prepare import prepare
from .renting import run, sweep

STEPS = {"prepare": prepare, "run": run, "finish": finish, "sweep": sweep}

if __name__ == "__main__":
    sys.exit(STEPS[sys.argv[1]]())
