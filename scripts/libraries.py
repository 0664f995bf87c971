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
    # The machines' Python, if the running one may be too old. uv must be able to find it.
    python: str = ""


LIBRARIES = {
    "gpytorch": Library("1.15.2", "test/means test/constraints test/priors"),
    "einops": Library(
        "0.8.2",
        "einops/tests/test_ops.py einops/tests/test_packing.py einops/tests/test_einsum.py "
        "einops/tests/test_layers.py einops/tests/test_examples.py -k 'not compile'",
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
        "tests/test_gpu_aampdist.py tests/test_gpu_mpdist.py tests/test_gpu_stimp.py",
        stand_ins=("NUMBA_ENABLE_CUDASIM=1", "NUMBA_DISABLE_JIT=1"),
    ),
    "torchdtw": Library("0.4.2", "tests", python="3.13"),
    "timm": Library(
        "1.0.32", "tests/test_layers.py tests/test_scheduler.py", needs_cuda_torch=True
    ),
    "e3nn": Library("0.6.0", "tests/o3/irreps_test.py tests/o3/rotation_test.py"),
    "pytorch-optimizer": Library(
        "4.1.2", "tests/test_loss_functions.py tests/test_lr_schedulers.py"
    ),
    "chex": Library(
        "0.1.92",
        "chex/_src/dataclass_test.py chex/_src/fake_test.py",
        stand_ins=("JAX_PLATFORMS=cpu",),
    ),
    "blackjax": Library(
        "1.7.1",
        "tests/test_util.py tests/smc/test_resampling.py",
        stand_ins=("JAX_PLATFORMS=cpu",),
    ),
}
