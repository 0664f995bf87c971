"""What only a real GPU can show. These skip without one, or without a CUDA build of torch."""

import functools
import importlib.util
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
