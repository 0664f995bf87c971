"""The default `check`, run as a script: it computes on the GPU, or says why it cannot."""

import ctypes
import importlib
import importlib.util
import sys
from typing import Any

CPU_ONLY = 3
# Out of memory, and in exclusive use: the GPU is busy, not broken.
_BUSY = (2, 46)


def call(name: str, *args: object) -> None:
    code = getattr(cuda, name)(*args)
    if code in _BUSY and mode == "again":
        sys.exit()
    if code:
        label = ctypes.c_char_p()
        cuda.cuGetErrorName(code, ctypes.byref(label))
        sys.exit(f"{name} failed with CUDA error {code} {(label.value or b'').decode()}")


def compute_with(name: str) -> None:
    module: Any = importlib.import_module(name)
    if not hasattr(module, {"torch": "cuda", "jax": "devices"}.get(name, "ones")):
        return  # Something else of that name, such as a folder of the project.
    if name == "torch":
        built = module.cuda.is_available() or module.version.cuda
        total = built and module.ones(3, device="cuda").sum().item()
    elif name == "jax":
        plugins = (importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
        built = any(plugins) or module.default_backend() == "gpu"
        total = built and module.device_put(module.numpy.ones(3), module.devices("gpu")[0]).sum()
    elif name == "cupy":
        built, total = True, module.ones(3).sum()
    else:
        built, total = True, module.ones(3, dtype=float, device="cuda").numpy().sum()
    if not built:
        print(f"{name} {module.__version__} is built for the CPU only.")
        sys.exit(CPU_ONLY)
    if float(total) != 3:
        sys.exit(f"{name} computed a wrong sum on the GPU")


if __name__ == "__main__":
    mode, *names = sys.argv[1:]
    if mode == "frameworks":
        for name in filter(importlib.util.find_spec, names):
            compute_with(name)
        sys.exit()
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"The NVIDIA driver cannot be loaded: {error}")
    count, device, value = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint()
    context, memory = ctypes.c_void_p(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for index in range(0 if mode == "present" else count.value or 1):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(4))
        call("cuMemsetD32_v2", memory, 7919, ctypes.c_size_t(1))
        call("cuMemcpyDtoH_v2", ctypes.byref(value), memory, ctypes.c_size_t(4))
        if value.value != 7919:
            sys.exit(f"GPU {index} returned wrong data")
    call("cuDriverGetVersion", ctypes.byref(value))
    print(f"{count.value} {value.value // 1000}.{value.value % 1000 // 10}")
