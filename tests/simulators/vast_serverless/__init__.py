"""Vast's serverless service, on top of the simulated account.

Each worker is a container that runs its template's start script, and so the real `vastai` Worker,
with TLS. A front before its port records the sessions and injects faults. `simulator.py` lists
the faults.
"""

from tests.simulators.vast_serverless.simulator import ServerlessSimulator, worker_image

__all__ = ["ServerlessSimulator", "worker_image"]
