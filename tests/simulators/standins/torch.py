"""Stands in for torch: a tensor holds megabytes of a card that a machine's processes share."""

import contextlib
import os
import types
from pathlib import Path

__version__ = "2.99+cpu" if os.environ.get("STANDIN_TORCH") == "cpu" else "2.99"
version = types.SimpleNamespace(cuda=None if "cpu" in __version__ else "12.8")
CARD_MB = 1000
_state = types.SimpleNamespace(started=False, fault=None, held=0, peak=0)


class OutOfMemoryError(RuntimeError):
    pass


def _start():
    if not cuda.is_available():
        raise RuntimeError("No CUDA GPUs are available")
    _state.started = True
    if _state.fault:
        raise RuntimeError(f"CUDA error: {_state.fault}")


def _hold(megabytes):
    _state.held += megabytes
    _state.peak = max(_state.peak, _state.held)
    Path.home().joinpath(f"held-{os.getpid()}").write_text(str(_state.held))


def _in_use():
    total = 0
    for path in Path.home().glob("held-*"):
        with contextlib.suppress(OSError, ValueError):
            os.kill(int(path.name[5:]), 0)
            total += int(path.read_text())
    return total


class ones:
    size = 0

    def __init__(self, size, device=None):
        _start()
        build, capability = os.environ.get("STANDIN_TORCH"), os.environ.get("SIMULATED_CAPABILITY")
        if build == "no kernels" or (build == "cu126" and float(capability) > 9):
            raise RuntimeError(
                "CUDA error: no kernel image is available for execution on the device\n"
                "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
            )
        if build == "broken":
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")
        if _in_use() + size > CARD_MB:
            raise OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} MiB")
        self.size = size
        _hold(size)

    def __del__(self):
        with contextlib.suppress(Exception):
            _hold(-self.size)

    def sum(self):
        return types.SimpleNamespace(item=lambda: self.size)


def launch_bad_kernel():
    _start()
    _state.fault = "an illegal memory access was encountered"


cuda = types.SimpleNamespace(
    is_available=lambda: bool(version.cuda) and not (Path.home() / "gpu-lost").exists(),
    is_initialized=lambda: _state.started,
    device_count=lambda: len(os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")),
    synchronize=_start,
    empty_cache=lambda: None,
    max_memory_allocated=lambda card=0: 0 if card else _state.peak << 20,
    reset_peak_memory_stats=lambda card=0: setattr(_state, "peak", _state.held),
)
