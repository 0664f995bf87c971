"""The `cache` setting, with real compilers.

Each run rents new simulated machines, with empty home folders. Each round starts with an empty
store. It takes Triton, g++, ninja, ccache and the CUDA toolkit in /usr/local/cuda, but no GPU.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import table
from tests.harness import SSH, Project
from tests.simulators.image import Image
from tests.simulators.vast import VastSimulator

KERNEL_TESTS = """
import subprocess

import pytest
import torch
import triton
import triton.language as tl
from torch.utils.cpp_extension import load
from triton.backends.compiler import GPUTarget

FUNCTIONS = {
    "softmax": lambda x: (x.sin() * 2).softmax(-1),
    "norm": lambda x: torch.nn.functional.layer_norm(x.tanh(), (64,)),
    "gelu": lambda x: torch.nn.functional.gelu(x @ x).sum(0),
    "loss": lambda x: x.log_softmax(0).exp().mean(1).sqrt(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compile(name):
    x = torch.rand(64, 64)
    torch.testing.assert_close(torch.compile(FUNCTIONS[name])(x), FUNCTIONS[name](x))


@triton.jit
def matmul(a, b, c, n, BLOCK: tl.constexpr):
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for k in range(0, n, BLOCK):
        total += tl.dot(tl.load(a + rows * n + columns + k), tl.load(b + (rows + k) * n + columns))
    tl.store(c + rows * n + columns, total)


@pytest.mark.parametrize("block", [32, 64, 128])
@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_triton(block, kind):
    signature = {"a": f"*{kind}", "b": f"*{kind}", "c": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(matmul, signature, {"BLOCK": block})
    assert triton.compile(source, target=GPUTarget("cuda", 89, 32)).asm["cubin"]


def test_extension():
    assert load("scale", ["scale.cpp"]).scale(torch.ones(2)).tolist() == [2, 2]


def test_nvcc(tmp_path):
    command = ["nvcc", "-arch=sm_89", "-c", "sorting.cu", "-o", tmp_path / "sorting.o"]
    subprocess.run(command, check=True)
"""
KERNELS = {
    "test_kernels.py": KERNEL_TESTS,
    "scale.cpp": """
        #include <torch/extension.h>
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
          m.def("scale", [](torch::Tensor x) { return x * 2; });
        }
    """,
    "sorting.cu": """
        #include <thrust/device_ptr.h>
        #include <thrust/sort.h>
        void sort(float *x, int n) {
          thrust::sort(thrust::device_pointer_cast(x), thrust::device_pointer_cast(x + n));
        }
    """,
}
# gcc's `-time` appends the CPU seconds of each program that it runs, the preprocessor included.
SETUP = """
import glob
from setuptools import Extension, setup
flags = ["-O2", "-g0", "-time={log}"]
setup(name="heavy", ext_modules=[Extension("heavy", glob.glob("*.cpp"), extra_compile_args=flags)])
"""
UNIT = """
#include <regex>
extern "C" int match{n}(const char *s) {{ return std::regex_match(s, std::regex("a{{{n}}}")); }}
"""
EXTENSION_TEST = """
import ctypes, importlib.util, pytest
@pytest.mark.parametrize("n", range({units}))
def test_match(n):
    library = ctypes.CDLL(importlib.util.find_spec("heavy").origin)
    assert getattr(library, f"match{{n}}")(b"a" * n)
"""
UNITS = 14
MACHINES = 4


class Runs:
    """A project with an empty store."""

    def __init__(self, bench):
        self.project = Project(Path(tempfile.mkdtemp(dir=bench.folder)))
        self.project.write({"pytest.ini": ""})
        self._image = Image(bench.folder / "images")

    def run(self, *settings):
        """Returns its seconds."""
        folder = self.project.base / f"vast{len(self.project.started)}"
        with VastSimulator(folder, image=self._image) as market:
            variables = {**market.env(), "REMOTE_GPU_POLL": "0.5", "REMOTE_GPU_CHECK": ""}
            if "PATH" in variables:
                variables["PATH"] += f":{self.project.environment['PATH']}"
            options = (f"--remote-gpu-{each}" for each in settings)
            began = time.monotonic()
            started = self.project.start(*SSH, *options, env=variables)
            started.process.wait()
            seconds = time.monotonic() - began
        result = started.finish()
        assert (result.code, set(result.totals)) == (0, {"passed"}), result
        return seconds


def _medians(bench, measure, tools):
    if missing := [name for name in tools if not shutil.which(name)]:
        sys.exit(f"This benchmark needs {', '.join(missing)}.")
    rounds = [measure(Runs(bench)) for _ in range(bench.rounds)]
    return map(statistics.median, zip(*rounds, strict=True))


def _run_kernels_twice(runs):
    runs.project.write(KERNELS)
    settings = ("cache=compile,build", "install=", "shards=1", f"python={sys.executable}")
    return [runs.run(*settings) for _ in range(2)]


def kernels(bench):
    tools = ("g++", "ninja", "ccache", "/usr/local/cuda/bin/nvcc")
    first, second = _medians(bench, _run_kernels_twice, tools)
    row = (f"{first:.1f} s", f"{second:.1f} s", f"{second / first:.2f}")
    yield table(["First run", "Second run, on a new machine", "Ratio"], [row])


def _build_extension(runs):
    """The compiler's CPU seconds: on one machine without the cache, and twice on all with it."""
    log, built = runs.project.base / "compiler-times", runs.project.base / "built"
    runs.project.write(
        {f"unit{n}.cpp": UNIT.format(n=n) for n in range(UNITS)},
        setup=SETUP.format(log=log),
        test_heavy=EXTENSION_TEST.format(units=UNITS),
    )

    def compiler_seconds(machines, cache):
        log.write_text("")
        built.write_text("")
        # Otherwise the first machine would run all the tests, and cut the other builds short.
        meet = f"echo >> {built}; until [ $(wc -l < {built}) -ge {machines} ]; do sleep 0.5; done"
        runs.run(f"shards={machines}", f"cache={cache}", f"build={meet}")
        rows = map(str.split, log.read_text().splitlines())
        return sum(float(row[0]) + float(row[1]) for row in rows)

    return [compiler_seconds(1, "none"), *(compiler_seconds(MACHINES, "build") for _ in range(2))]


def extension(bench):
    figures = list(_medians(bench, _build_extension, ("g++", "ccache")))
    names = ("1 machine, no cache", f"{MACHINES} machines, empty cache", "The next run")
    rows = [
        (name, f"{seconds:.1f} s", f"{seconds / figures[0]:.2f}")
        for name, seconds in zip(names, figures, strict=True)
    ]
    yield table(["Run", "Compiler's CPU time", "Builds"], rows)


BENCHMARKS = {"cache-kernels": kernels, "cache-extension": extension}
