"""The default `check`, run as a script: write to each GPU through the driver and read it back."""

import ctypes
import sys


def call(name: str, *args: object) -> None:
    code = getattr(cuda, name)(*args)
    if code:
        label = ctypes.c_char_p()
        cuda.cuGetErrorName(code, ctypes.byref(label))
        sys.exit(f"{name} failed with CUDA error {code} {(label.value or b'').decode()}")


if __name__ == "__main__":
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(f"The NVIDIA driver cannot be loaded: {error}")
    count, device, value = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint()
    context, memory = ctypes.c_void_p(), ctypes.c_uint64()
    if sys.argv[1:] == ["version"]:
        call("cuDriverGetVersion", ctypes.byref(value))
        print(f"{value.value // 1000}.{value.value % 1000 // 10}")
        sys.exit()
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for index in range(count.value or 1):
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        call("cuCtxSetCurrent", context)
        call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(4))
        call("cuMemsetD32_v2", memory, 7919, ctypes.c_size_t(1))
        call("cuMemcpyDtoH_v2", ctypes.byref(value), memory, ctypes.c_size_t(4))
        if value.value != 7919:
            sys.exit(f"GPU {index} returned wrong data")
