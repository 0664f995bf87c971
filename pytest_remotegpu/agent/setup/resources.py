"""The container's limits on cores and memory. `nproc` and `free` show those of the whole host."""

from __future__ import annotations

import contextlib
import math
import os
import resource

_CGROUP = "/sys/fs/cgroup"
_BYTES_PER_COMPILER = 4 << 30
_THREAD_VARIABLES = (
    "OMP_NUM",
    "MKL_NUM",
    "OPENBLAS_NUM",
    "NUMEXPR_NUM",
    "RAYON_NUM",
    "TOKIO_WORKER",
)


def _numbers(folder: str, *names: str) -> list[int]:
    """Empty if a file is missing, or says that there is no limit."""
    found: list[int] = []
    with contextlib.suppress(OSError, ValueError):
        for name in names:
            with open(os.path.join(folder, name)) as file:
                found += map(int, file.read().split())
        return found if min(found) > 0 else []
    return []


def usable_cores(cgroup: str = _CGROUP) -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = _numbers(cgroup, "cpu.max")
    quota = quota or _numbers(cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def usable_memory(cgroup: str = _CGROUP) -> int:
    return min(
        [
            os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            # As `ulimit -m` and Slurm set it.
            *(limit for limit in resource.getrlimit(resource.RLIMIT_RSS) if limit > 0),
            *_numbers(cgroup, "memory.max"),
            *_numbers(cgroup, "memory/memory.limit_in_bytes"),
        ]
    )


def limit_variables(workers: int, cgroup: str = _CGROUP) -> dict[str, str]:
    cores = usable_cores(cgroup)
    jobs = str(max(1, min(cores, usable_memory(cgroup) // _BYTES_PER_COMPILER)))
    threads = {f"{name}_THREADS": str(max(1, cores // workers)) for name in _THREAD_VARIABLES}
    return {"MAX_JOBS": jobs, "CMAKE_BUILD_PARALLEL_LEVEL": jobs, **threads}
