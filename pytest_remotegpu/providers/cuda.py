"""Which drivers and GPUs can run code that is built for a version of CUDA.

GPUs are given by their compute capability, and drivers by the newest CUDA that they support.
"""

from __future__ import annotations

from dataclasses import dataclass

# The torch on PyPI: from which minor release of torch 2 on, it is built for which CUDA. From the
# nvidia-cuda-runtime that `uv pip compile` resolves for each release.
TORCH_ON_PYPI = {0: 11.7, 1: 12.1, 5: 12.4, 7: 12.6, 8: 12.8, 11: 13.0, 15: 13.2}
NEWEST_KNOWN_TORCH = 16
# By Python: the last minor release of torch 2 that has a wheel for it. From the same source.
LAST_TORCH_FOR = {"3.9": 8, "3.10": 14}


@dataclass(frozen=True)
class CudaNeeds:
    """What some code needs of a host. None is "no limit that we know of"."""

    driver: float | None = None
    oldest_gpu: float | None = None
    newest_gpu: float | None = None
    # What sets the limits on the GPU, for messages.
    limited_by: str = ""

    @classmethod
    def of_toolkit(cls, cuda: float | None) -> CudaNeeds:
        """From NVIDIA's release notes: Hopper came with 11.8, Blackwell with 12.8, and 13.0
        dropped everything before Turing.
        """
        if not cuda:
            return cls()
        newest = None if cuda >= 12.8 else 9.0 if cuda >= 11.8 else 8.9
        return cls(cuda, 7.5 if cuda >= 13 else None, newest, f"CUDA {cuda:g}")

    def runs_on(self, capability: float) -> bool:
        return (self.oldest_gpu or 0) <= capability <= (self.newest_gpu or capability)

    def together_with(self, other: CudaNeeds) -> CudaNeeds:
        oldest = max(self.oldest_gpu or 0, other.oldest_gpu or 0) or None
        newest = min(filter(None, (self.newest_gpu, other.newest_gpu)), default=None)
        driver = max(self.driver or 0, other.driver or 0) or None
        is_ours = (oldest, newest) == (self.oldest_gpu, self.newest_gpu)
        return CudaNeeds(driver, oldest, newest, self.limited_by if is_ours else other.limited_by)


@dataclass(frozen=True)
class TorchBuild:
    # As `2.7.1`, or only `2.7`.
    version: str
    cuda: float

    @classmethod
    def on_pypi(cls, minor: int) -> TorchBuild:
        """A release past the table is taken to be built like the last one in it."""
        return cls(f"2.{minor}", TORCH_ON_PYPI[max(n for n in TORCH_ON_PYPI if n <= minor)])

    @property
    def full_version(self) -> str:
        return f"{self.version}+cu{self.cuda * 10:.0f}"

    @property
    def needs(self) -> CudaNeeds:
        """From the CUDA support matrix in PyTorch's RELEASE.md, and .ci/manywheel/build_cuda.sh.

        torch brings CUDA's libraries with it, and these run on any driver of their major version.
        """
        has_volta = self.version.split(".")[:2] in (["2", "8"], ["2", "9"], ["2", "10"])
        oldest = 5.0 if self.cuda < 12.8 else 7.0 if has_volta and self.cuda < 13 else 7.5
        newest = CudaNeeds.of_toolkit(self.cuda).newest_gpu
        name = f"torch {self.version} for CUDA {self.cuda:g}"
        return CudaNeeds(float(int(self.cuda)), oldest, newest, name)
