"""What only a real GPU can show. These skip without one, or without a CUDA build of torch."""

import functools
import importlib.util
import shutil
import subprocess
import sys

import pytest

from pytest_remotegpu.agent.setup import probe
from tests.e2e.test_gpu_sharing import meeting


@functools.cache
def has_a_card():
    command = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return not subprocess.run(command, capture_output=True).returncode


def needs(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")


@pytest.fixture(autouse=True)
def _card():
    if not has_a_card():
        pytest.skip("needs a GPU, and torch with CUDA")


@pytest.mark.parametrize("mode", [["first"], ["again"], ["frameworks", "torch"]])
def test_the_check_passes_only_with_a_card(project, mode):
    command = (sys.executable, "-I", probe.__file__, *mode)
    assert project.spawn(*command).finish().code == 0
    assert project.spawn(*command, env={"CUDA_VISIBLE_DEVICES": ""}).finish().code == 1


def test_a_device_side_assert_fails_only_its_own_test(project):
    project.write(
        test_it="""
        import torch
        def test_bad(): torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")]
        def test_next(): assert torch.ones(2, device="cuda").sum() == 2
        """
    )
    result = project.local("--remote-gpu-check=auto")
    assert list(result.outcomes.values()) == ["failed", "passed"], result
    assert "device-side assert" in result.tests["test_bad"]["message"]
    assert "No test used the GPU" not in result.output


def test_out_of_memory_on_a_shared_card_is_tried_alone(project, tmp_path):
    most = "torch.empty(int(0.6 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device='cuda')"
    project.write(
        test_holder=f"""
        import torch
        def test_holds():
            held = {most}
            {meeting(tmp_path, "held")}
            {meeting(tmp_path, "tried")}
        """,
        test_large=f"""
        import torch
        def test_crowded():
            {meeting(tmp_path, "held")}
            try: {most}
            finally: {meeting(tmp_path, "tried")}
        """,
    )
    result = project.local("-n2", "--remote-gpu-shards=1")
    assert (result.code, result.tests["test_crowded"].get("ran_alone")) == (0, True), result


def test_peak_memory_is_each_tests_own(project):
    project.write(
        test_it="""
        import pytest, torch
        @pytest.mark.parametrize("megabytes", [512, 64])
        def test_it(megabytes): torch.empty(megabytes << 20, dtype=torch.uint8, device="cuda")
        """
    )
    assert [test["peak_memory_mb"] for test in project.local().report["tests"]] == [512, 64]


@pytest.mark.parametrize("framework", ["jax", "cupy"])
def test_the_check_computes_with_other_frameworks(project, framework):
    needs(framework)
    command = (sys.executable, "-I", probe.__file__, "frameworks", framework)
    assert project.spawn(*command).finish().code == 0
    assert project.spawn(*command, env={"CUDA_VISIBLE_DEVICES": ""}).finish().code == 1


# Each writes to an address that is not mapped, and returns before the GPU has got there.
WILD_WRITES = {
    "triton": """
        import torch, triton, triton.language as tl
        @triton.jit
        def kernel(pointer, offset): tl.store(pointer + offset, 1.0)
        def write(offset): kernel[(1,)](torch.ones(1, device="cuda"), offset)
        """,
    "cupy": """
        import cupy
        source = 'extern "C" __global__ void k(float* p, long long n) { p[n] = 1; }'
        def write(offset):
            cupy.RawKernel(source, "k")((1,), (1,), (cupy.ones(1, "f"), cupy.int64(offset)))
        """,
    "numba": """
        import numpy
        from numba import cuda
        @cuda.jit
        def kernel(array, offset): array[offset] = 1
        array = cuda.to_device(numpy.ones(1))
        def write(offset): kernel[1, 1](array, offset)
        """,
}


@pytest.mark.parametrize("framework", WILD_WRITES)
def test_a_fault_after_the_last_line_fails_the_test_that_launched_the_kernel(project, framework):
    needs(framework)
    project.write(
        kernels=WILD_WRITES[framework],
        test_it="""
        from kernels import write
        def test_before(): write(0)
        def test_wild(): write(1 << 40)
        def test_after(): write(0)
        """,
    )
    result = project.local("--remote-gpu-check=auto")
    assert list(result.outcomes.values()) == ["passed", "failed", "passed"], result


@pytest.mark.parametrize("isolate", ["none", "file"])
def test_a_suite_that_starts_cuda_on_import_survives_a_crash(project, isolate):
    project.write(
        conftest="import torch; torch.ones(1, device='cuda')",
        test_it="""
        import os, torch
        def test_crash(): os.abort()
        def test_next(): assert torch.ones(2, device="cuda").sum() == 2
        """,
    )
    result = project.local(f"--remote-gpu-isolate={isolate}")
    assert list(result.outcomes.values()) == ["failed", "passed"], result


def test_a_kernel_that_outlasts_the_timeout_fails_only_its_own_test(project):
    project.write(
        test_it="""
        import torch
        torch.ones(1, device="cuda")
        def test_slow(): torch.cuda._sleep(10**11); torch.cuda.synchronize()
        def test_next(): assert torch.ones(2, device="cuda").sum() == 2
        """
    )
    result = project.local("--remote-gpu-test-timeout=5s")
    assert list(result.outcomes.values()) == ["failed", "passed"], result
    assert "in synchronize" in result.output


def test_jax_workers_share_one_card(project, tmp_path):
    needs("jax")
    source = f"""
        import jax
        def test_it():
            held = jax.numpy.ones(1 << 20).block_until_ready()
            assert held.device.platform == "gpu"
            {meeting(tmp_path, "held")}
        """
    project.write(test_a=source, test_b=source)
    result = project.local("-n2", "--remote-gpu-shards=1")
    assert result.totals == {"passed": 2}, result
    assert "No test used the GPU" not in result.output


COMPILING = {
    "kernels.py": """
        import triton, triton.language as tl
        @triton.jit
        def scale(x): tl.store(x, tl.load(x) * FACTOR)
        def graph(x): return x.relu() * FACTOR
        """,
    "factor.cuh": "constexpr int factor = FACTOR;",
    "scale.cu": """
        #include "factor.cuh"
        __global__ void kernel(float *x) { *x *= factor; }
        extern "C" void scale(float *x) { kernel<<<1, 1>>>(x); }
        """,
    "scale.cpp": """
        #include <ATen/core/Tensor.h>
        #include <torch/library.h>
        extern "C" void scale(float *x);
        TORCH_LIBRARY(mine, m) { m.def("scale", [](at::Tensor x) { scale(x.data_ptr<float>()); }); }
        """,
    "test_it.py": """
        import os, pathlib, pytest, torch, kernels
        from torch.utils.cpp_extension import load

        @pytest.fixture
        def x():
            return torch.ones(1, device="cuda")

        def test_triton(x, record_property):
            folder = pathlib.Path(os.environ["TRITON_CACHE_DIR"])
            before = {path: path.stat().st_mtime for path in folder.glob("*/*.cubin")}
            kernels.scale[(1,)](x)
            after = {path: path.stat().st_mtime for path in folder.glob("*/*.cubin")}
            record_property("warm", int(before == after))
            assert x.item() == int(os.environ["WANTED"])

        def test_inductor(x, record_property):
            assert torch.compile(kernels.graph)(x).item() == int(os.environ["WANTED"])
            record_property("warm", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])

        def test_extension(x, record_property, monkeypatch, tmp_path):
            monkeypatch.setenv("CCACHE_STATSLOG", str(tmp_path / "log"))
            load("mine", ["scale.cpp", "scale.cu"], is_python_module=False)
            record_property("warm", (tmp_path / "log").read_text().count("_cache_hit"))
            torch.ops.mine.scale(x)
            assert x.item() == int(os.environ["WANTED"])
        """,
}


def test_the_cache_carries_kernels_and_notices_an_edit(project):
    needs("triton")
    if missing := [name for name in ("nvcc", "ninja", "ccache") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")

    def warm(factor):
        """For Triton, Inductor and the extension: how many compiles the cache has served."""
        project.write({n: text.replace("FACTOR", str(factor)) for n, text in COMPILING.items()})
        options = ("--remote-gpu-cache=compile", f"--remote-gpu-env=WANTED={factor}")
        result = project.local(*options, "--remote-gpu-shards=1", "--durations=3")
        print(result.output)
        assert result.totals == {"passed": 3}, result
        return [test["numbers"]["warm"] for test in result.tests.values()]

    assert [warm(2), warm(2), warm(3)] == [[0, 0, 0], [1, 1, 2], [0, 0, 1]]


# Each defines `run`, and `is_warm` for after it.
JITS = {
    "cupy": """
        import cupy, os
        before = set(os.listdir(os.environ["CUPY_CACHE_DIR"]))
        source = '#include "factor.cuh"\\nextern "C" __global__ void k(int* p) { *p = factor; }'
        def run():
            x = cupy.zeros(1, "i")
            cupy.RawKernel(source, "k", options=(f"-I{os.getcwd()}",))((1,), (1,), (x,))
            return x.item()
        def is_warm(): return before == set(os.listdir(os.environ["CUPY_CACHE_DIR"]))
        """,
    "jax": """
        import jax, numpy
        from constants import factor
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        def run(): return jax.jit(lambda x: x * factor)(numpy.ones(1)).item()
        def is_warm(): return "/jax/compilation_cache/cache_hits" in events
        """,
    "numba": """
        import numba
        from constants import factor
        @numba.njit(cache=True)
        def run(): return factor
        def is_warm(): return bool(run.stats.cache_hits)
        """,
}


@pytest.mark.parametrize("framework", JITS)
def test_the_cache_carries_other_frameworks_kernels(project, framework):
    """CuPy and Numba alone would not notice these edits."""
    needs(framework)
    project.write(
        kernels=JITS[framework],
        test_it="""
        import kernels
        def test_it(record_property):
            record_property("factor", kernels.run())
            record_property("warm", int(kernels.is_warm()))
        """,
    )
    for factor, warm in [(2, 0), (2, 1), (30, 0)]:
        if not warm:
            header = f"constexpr int factor = {factor};"
            project.write({"factor.cuh": header}, constants=f"factor = {factor}")
        result = project.local("--remote-gpu-cache=compile")
        assert result.tests["test_it"].get("numbers") == {"factor": factor, "warm": warm}, result
