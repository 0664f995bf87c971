"""Real GPU libraries, each with a part of its suite that runs on a CPU."""

from typing import NamedTuple


class Library(NamedTuple):
    # The version of its source distribution.
    version: str
    args: str
    # Variables that stand in for the GPU.
    stand_ins: tuple[str, ...] = ()
    # Variables that its own instructions tell the user to export.
    exported: tuple[str, ...] = ()
    needs_cuda_torch: bool = False


LIBRARIES = {
    "gpytorch": Library("1.15.2", "test/means test/constraints test/priors"),
    "einops": Library(
        "0.8.2",
        "einops/tests/test_ops.py einops/tests/test_packing.py einops/tests/test_einsum.py "
        "-k 'not compile'",
        exported=("EINOPS_TEST_BACKENDS=numpy,torch",),
    ),
    "accelerate": Library(
        "1.16.0", "tests/test_hooks.py tests/test_offload.py tests/test_memory_utils.py"
    ),
    "optax": Library(
        "0.2.9",
        "optax/schedules/_schedule_test.py optax/schedules/_join_test.py",
        stand_ins=("JAX_PLATFORMS=cpu",),
    ),
    "liger-kernel": Library(
        "0.8.7",
        "test/transformers/test_softmax.py",
        stand_ins=("TRITON_INTERPRET=1",),
        needs_cuda_torch=True,  # PyPI's torchvision does not load beside the CPU build.
    ),
    "stumpy": Library(
        "1.14.1",
        "tests/test_gpu_aampdist.py tests/test_gpu_mpdist.py",
        stand_ins=("NUMBA_ENABLE_CUDASIM=1", "NUMBA_DISABLE_JIT=1"),
    ),
}
