"""Watches the GPU from inside a test process, without importing a framework or starting CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import glob
import os
import re
import sys
import threading
import warnings
from time import monotonic  # Bound now, out of reach of a test's mocks.
from typing import Any

from ...protocol.events import Report
from ...protocol.runner import Result

# After one of these, every CUDA call in the process fails.
_STICKY = re.compile(
    "(?i)device-side assert|illegal[ _-](memory access|address|instruction)|misaligned[ _]address"
    "|launch (failure|timed out)|uncorrectable ECC|CUDA_ERROR_(ASSERT|LAUNCH_FAILED)"
)
_OUT_OF_MEMORY = re.compile("(?i)out[ _]?of[ _]?memory|RESOURCE_EXHAUSTED|_ALLOC_FAILED")
# The driver's codes for those errors. A context that was destroyed, say, is not among them.
_STICKY_CODES = (214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 999)


def driver() -> Any:
    """The driver, if something in this process has loaded and started it."""
    with contextlib.suppress(OSError):
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        if not cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())):
            return cuda
    return None


def may_fork() -> bool:
    """Neither threads nor CUDA survive a fork, but the locks that they hold do."""
    if sys.platform == "darwin":
        return False  # Nor do macOS's system frameworks, which any import may have started.
    if threading.active_count() > 1 or driver() or _torch_cuda():
        return False
    if _native_threads() > 1:
        # OpenBLAS ends its threads before a fork, and starts them again later. OpenMP does not.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            os.waitpid(os.fork() or os._exit(0), 0)
    return _native_threads() <= 1


def _native_threads() -> int:
    return len(glob.glob("/proc/self/task/*"))


def _torch_cuda() -> Any:
    try:
        cuda = vars(sys.modules["torch"])["cuda"]
        return cuda if cuda.is_initialized() is True else None
    except Exception:
        return None


def _on_each_gpu(cuda: Any, method: str) -> list[Any]:
    with contextlib.suppress(Exception):
        call, gpus = getattr(cuda, method), range(1, getattr(cuda, "device_count", int)())
        return [call(gpu) for gpu in (0, *gpus)] if gpus else [call()]
    return []


class GpuWatch:
    def __init__(self) -> None:
        self.driver: Any = None
        self.looks = 0

    def find_driver(self) -> Any:
        """Looking costs as much as a trivial test, which is far too short to have started CUDA."""
        self.looks += 1
        if not self.driver and (self.looks < 20 or monotonic() > self.began + 0.01):
            self.driver = driver()
        return self.driver

    def before_test(self) -> None:
        self.began = monotonic()
        if cuda := _torch_cuda():
            _on_each_gpu(cuda, "reset_peak_memory_stats")

    def synchronize(self, found: Result) -> str:
        """Launches are asynchronous, so a fault would otherwise show in the next test."""
        if cuda := _torch_cuda():
            found["gpu_used"] = True
            peaks = _on_each_gpu(cuda, "max_memory_allocated")
            if peaks and type(peaks[0]) is int:
                found["measures"]["mb"] = sum(peaks) >> 20
            try:
                cuda.synchronize()
            except Exception as error:
                return f"{type(error).__name__}: {error}"
        elif cuda := self.find_driver():
            code = cuda.cuCtxSynchronize()
            for gpu in range(16):
                flags, active = ctypes.c_uint(), ctypes.c_int()
                with contextlib.suppress(AttributeError):
                    cuda.cuDevicePrimaryCtxGetState(gpu, ctypes.byref(flags), ctypes.byref(active))
                if active or not code:
                    found["gpu_used"] = True
            if code in _STICKY_CODES:
                return f"CUDA error {code}"
        return ""

    def after_test(self, found: Result) -> None:
        """Add what the daemon must know. A test that has corrupted the CUDA context is failed."""
        reports = found["reports"]
        fault = self.synchronize(found)
        failed = [each for each in reports if each["outcome"] == "failed"]
        errors = " ".join(
            each["crash"][2] if "crash" in each else each.get("traceback", "")[-2000:]
            for each in reports
        )
        if fault or _STICKY.search(errors):
            found["corrupted"] = True
        if fault and not failed and not any("wasxfail" in r and "traceback" in r for r in reports):
            text = f"This test left CUDA unusable in its process: {fault}"
            failure = Report(when="call", outcome="failed", message=text)
            reports[:] = [r for r in reports if r["when"] != "call" or "subtest" in r]
            reports.insert(-1, failure)
        if failed and _OUT_OF_MEMORY.search(errors):
            found["oom"] = True
        # Not otherwise: a finalizer that runs earlier than in plain pytest can fail the next test.
        if failed and ("gpu_used" in found or "oom" in found):
            _release_memory()


def _release_memory() -> None:
    """pytest keeps a failure's frames, and with them whatever the test had allocated."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    gc.collect()
    with contextlib.suppress(Exception):
        _torch_cuda().empty_cache()
