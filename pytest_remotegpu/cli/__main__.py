"""`python -m pytest_remotegpu.cli`, where the `remotegpu` script is not on the PATH."""

import sys

from . import main

sys.exit(main())
