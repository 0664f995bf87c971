"""The tests that a selftest runs on the machine, which has only pytest and maybe Python 3.9.

Each records what it has seen as the property `evidence`, or gives it as its failure's message.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import os
import platform
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from ..agent.daemon.lease import ask_watchdog

# What the controller expects of this machine. `job.py` appends a line that fills it in.
EXPECTED: dict[str, Any] = {}

RULER_TAG = "remotegpu-ruler"
RULER_LINES = 3000
RULER_WIDTH = 400
LONG_LINES = (500, 1000, 4000, 16000)
BURST_PARTS = 48

_KERNEL = """\
#include <stdio.h>
__global__ void square(int *out) { out[threadIdx.x] = threadIdx.x * threadIdx.x; }
int main() {
  int host[32] = {0}, *device = 0, sum = 0;
  cudaMalloc((void **)&device, sizeof host);
  square<<<1, 32>>>(device);
  cudaMemcpy(host, device, sizeof host, cudaMemcpyDeviceToHost);
  for (int i = 0; i < 32; i++) sum += host[i];
  printf("%d, %s", sum, cudaGetErrorString(cudaGetLastError()));
}
"""
_SUM_OF_SQUARES = sum(number * number for number in range(32))


def ruler_line(number: int, width: int) -> str:
    return f"{RULER_TAG} {number} ".ljust(width - 1, "-") + "|"


def digest(text: str) -> str:
    """Too short to tell anything of the text, and long enough to recognise a key."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _output_of(*command: str) -> str:
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        return str(error)
    return done.stdout.decode(errors="replace").strip()


def _version_of(program: str, pattern: str) -> str | None:
    found = re.search(pattern, _output_of(program, "--version")) if shutil.which(program) else None
    return found[1] if found else None


def test_contents(record_property: Callable[[str, object], None]) -> None:
    found = {
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "torch": None,
        "torch's CUDA": None,
        "nvcc": _version_of("nvcc", r"release (\d+\.\d+)"),
        "g++": _version_of("g++", r"(\d+\.\d+\.\d+)"),
        "git": _version_of("git", r"(\d+\.\d+\.\d+)"),
    }
    with contextlib.suppress(ImportError):
        torch = importlib.import_module("torch")
        found["torch"] = torch.__version__.partition("+")[0]
        found["torch's CUDA"] = torch.version.cuda
    has = [f"{name} {version}" if version else f"no {name}" for name, version in found.items()]
    evidence = f"{', '.join(has)}; user id {os.getuid()}"
    if not EXPECTED["contents"]:
        pytest.skip(f"it is no default image, and has {evidence}")
    wrong = [f"{name} {want}" for name, want in EXPECTED["contents"].items() if found[name] != want]
    if wrong:
        pytest.fail(f"expected {', '.join(wrong)}, and found {evidence}")
    record_property("evidence", evidence)


def test_kernel(record_property: Callable[[str, object], None], tmp_path: Path) -> None:
    # The agent sets this variable from the GPU, and a project's build goes by it.
    architecture = "sm_" + os.environ.get("CUDAARCHS", "").partition(";")[0]
    if not EXPECTED["contents"] and (architecture == "sm_" or not shutil.which("nvcc")):
        pytest.skip("nothing is assumed of this machine's nvcc, and it has none or no GPU")
    source, program = tmp_path / "square.cu", tmp_path / "square"
    source.write_text(_KERNEL)
    messages = _output_of("nvcc", f"-arch={architecture}", "-o", str(program), str(source))
    if not program.exists():
        pytest.fail(f"nvcc failed for {architecture}: {messages[-300:]}")
    printed = _output_of(str(program))
    if not printed.startswith(f"{_SUM_OF_SQUARES},"):
        pytest.fail(f"the kernel should give {_SUM_OF_SQUARES}, and gave {printed[-300:]}")
    record_property("evidence", f"compiled for {architecture}, and gave the right sum")


def test_watchdog(record_property: Callable[[str, object], None]) -> None:
    obstacle = ask_watchdog(os.path.expanduser(EXPECTED["home"]))
    if obstacle:
        pytest.fail(obstacle)
    record_property("evidence", "it answers, and sees nothing that would keep it from ending")


def test_variables(record_property: Callable[[str, object], None]) -> None:
    """The controller looks for the account's keys among these digests."""
    values = list(os.environ.values())
    if EXPECTED["is_container"]:
        with contextlib.suppress(OSError), open("/proc/1/environ", errors="replace") as file:
            given = [entry.partition("=")[2] for entry in file.read().split("\0")]
            record_property("longest", max(map(len, given)))
            values += given
    words = {word for value in values for word in (value, *re.findall(r"[\w-]{16,200}", value))}
    record_property("digests", " ".join(digest(word) for word in words if len(word) >= 8))


def test_log() -> None:
    """Writes to the container's log. The controller measures what is left of it there."""
    widths = [RULER_WIDTH] * RULER_LINES + [*LONG_LINES, 40]
    with open("/proc/1/fd/1", "w", buffering=1) as log:
        for number, width in enumerate(widths):
            log.write(ruler_line(number, width) + "\n")


def test_burst(record_property: Callable[[str, object], None]) -> None:
    """Random kilobytes, which fill the largest pieces that a provider carries results in."""
    for number in range(BURST_PARTS):
        record_property(f"part {number}", os.urandom(1000).hex())


def test_crash() -> None:
    os.kill(os.getpid(), signal.SIGSEGV)


def test_after_crash() -> None:
    """It passes by running at all."""
