"""Provider `slurm`: jobs on a cluster, submitted here or through a login node."""

from .provider import SlurmProvider

__all__ = ["SlurmProvider"]
