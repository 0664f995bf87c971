"""Provider `slurm`: jobs on a cluster, submitted here or through a login node.

Each machine is a batch job that runs `holder.py` and holds its GPUs. The link is an `srun` step in
that job. `commands.py` runs Slurm's programs, `arguments.py` and `script.py` build the job,
`gres.py` reads the cluster's GPUs, and `jobs.py` reads the queue.
"""

from typing import TYPE_CHECKING

from ... import values
from ...options import Setting
from ..lazy import lazy_exports

if TYPE_CHECKING:
    from .provider import SlurmProvider

__all__ = ["SlurmProvider"]
__getattr__ = lazy_exports(__name__, __all__, ".provider")

PARTITION: Setting[str | None] = Setting("partition", values.text, None, "the Slurm partition")
SLURM_ARGS: Setting[str | None] = Setting(
    "slurm-args",
    values.text,
    None,
    "further arguments for Slurm's allocation, such as '--qos=short'",
)
OWN_SETTINGS = (PARTITION, SLURM_ARGS)
