import subprocess
import time
from importlib import metadata

import pytest

from tests.simulators.image import Gpu
from tests.simulators.support import shared_image

CUDA_ROUND_TRIP = """
from ctypes import *
cuda = CDLL("libcuda.so.1")
if error := cuda.cuInit(0):
    name = c_char_p()
    cuda.cuGetErrorName(error, byref(name))
    raise SystemExit(print(error, name.value.decode()))
count, device, context, memory, back = c_int(), c_int(), c_void_p(), c_uint64(), (c_uint * 2)()
assert not any([
    cuda.cuDeviceGetCount(byref(count)),
    cuda.cuDeviceGet(byref(device), 0),
    cuda.cuDevicePrimaryCtxRetain(byref(context), device),
    cuda.cuCtxSetCurrent(context),
    cuda.cuMemAlloc_v2(byref(memory), c_size_t(8)),
    cuda.cuMemsetD32_v2(memory, 7, c_size_t(2)),
    cuda.cuMemcpyDtoH_v2(back, memory, c_size_t(8)),
])
print(count.value, list(back))
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return shared_image(tmp_path_factory)


def run(container, *argv):
    done = subprocess.run(
        argv, env=container.env, cwd=container.home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def installed(container):
    script = "from importlib.metadata import *; print(*(d.name for d in distributions()))"
    return run(container, "python", "-c", script).split()


def test_has_pytest_but_not_the_plugin(image, tmp_path):
    container = image.container(tmp_path)
    assert run(container, "pytest", "--version") == f"pytest {pytest.__version__}"
    assert not {"pytest-remotegpu", "requests", "pytest-cov"} & set(installed(container))


def test_pytest_can_be_left_out(tmp_path_factory, tmp_path):
    image = shared_image(tmp_path_factory, packages=["pip"])
    assert installed(image.container(tmp_path)) == ["pip"]


def test_an_install_stays_in_its_container(image, tmp_path):
    first, second = image.container(tmp_path / "a"), image.container(tmp_path / "b")
    (first.home / "sample.py").touch()
    (first.home / "pyproject.toml").write_text(
        '[project]\nname = "sample"\nversion = "1"\n[tool.setuptools]\npy-modules = ["sample"]\n'
    )
    run(first, "pip", "install", "-e", ".")
    run(first, "python", "-I", "-c", "import sample")
    assert "sample" not in installed(second)
    assert not list(metadata.distributions(name="sample"))


def test_nvidia_smi(image, tmp_path):
    container = image.container(tmp_path, gpus=[Gpu(), Gpu(memory_mib=12288)], bad_gpu=True)
    query = ["nvidia-smi", "--query-gpu=memory.total,index"]
    assert run(container, *query, "--format=csv,noheader") == "24564 MiB, 0\n12288 MiB, 1"
    assert run(container, *query, "--format=csv,noheader,nounits") == "24564, 0\n12288, 1"
    assert run(container, "nvidia-smi", "-L").startswith("GPU 0: NVIDIA GeForce RTX 4090 (UUID: ")


@pytest.mark.parametrize(
    ("bad_gpu", "expected"),
    [(False, "1 [7, 7]"), (True, "804 CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE")],
)
def test_cuda_driver(image, tmp_path, bad_gpu, expected):
    container = image.container(tmp_path, bad_gpu=bad_gpu)
    assert run(container, "python", "-c", CUDA_ROUND_TRIP) == expected


def test_wrong_clock(image, tmp_path):
    container = image.container(tmp_path, clock_offset=-7200)
    script = "import time; print(time.time(), time.monotonic())"
    wall, monotonic = map(float, run(container, "python", "-c", script).split())
    assert wall == pytest.approx(time.time() - 7200, abs=60)
    assert monotonic == pytest.approx(time.monotonic(), abs=60)
