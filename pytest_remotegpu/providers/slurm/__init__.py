"""Provider `slurm`."""

from ..base import Provider


class SlurmProvider(Provider):
    name = "slurm"
