"""A local Vast.ai: its HTTP API, and containers that really run what they are sent.

    with VastSimulator(folder, image=Image(image_folder)) as sim:
        sim.inject("offer_taken", variant="410")
        subprocess.run(["pytest", ...], env={**os.environ, **sim.env()})
        assert not sim.billing()

`faults.py` lists the faults. `python -m tests.simulators.vast` serves it for use by hand.

A container is a folder and a process tree, not a sandbox: HOME, TMPDIR and /proc/1/ are its own,
but any other absolute path, /root and /workspace included, is the test machine's. It needs Linux.
"""

from tests.simulators.image import Image
from tests.simulators.vast.market import default_offers, make_offer
from tests.simulators.vast.simulator import VastSimulator

__all__ = ["Image", "VastSimulator", "default_offers", "make_offer"]
