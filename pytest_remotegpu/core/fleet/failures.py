"""Classifies a failed set-up: either the host is at fault and is replaced, or the job is."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from .. import cuda_libraries
from ..records import Failed
from .machine import BOOT_PHASES, Machine, Phase

# If this many hosts fail a check in the same way, and none has passed it, the job is at fault.
_HOSTS_TO_BLAME_THE_IMAGE = 3
_BEFORE_ANY_CHECK = {*BOOT_PHASES, Phase.UPLOADING, Phase.ENDING}
DISK_IS_FULL = re.compile("No space left on device|Disk quota exceeded")
MORE_DISK = "Raise `disk` for rented machines, or free some space on your own hosts."
_DOWNLOADING_STEPS = ("install", "clone", "python", "build")
# In the words of pip, uv, git, curl, apt and conda.
_NETWORK_FAULT = re.compile(
    "Could not resolve|name resolution|Name or service not known|dns error|Network is unreachable"
    "|No route to host|Connection (reset|refused|aborted|broken|closed)|timed out|early EOF"
    "|Timeout(Error| was)|Failed to (connect|fetch|establish)|error sending request|RPC failed"
    "|SSLError|CERTIFICATE_VERIFY_FAILED|invalid peer certificate|ProxyError|Download error"
    "|IncompleteRead|(HTTP|error:?|status:?) (429|50[234])|made no progress",
    re.IGNORECASE,
)
# What would happen on any host.
_PROJECT_FAULT = re.compile(
    "ResolutionImpossible|No solution found|No matching distribution|Could not solve"
    "|Invalid requirement|subprocess-exited-with-error|Failed to build|build backend|not found"
)
# Other hosts are tried until this many have failed, unless one has got through.
_HOSTS_FOR_A_NETWORK_FAULT = 3
_HOSTS_FOR_AN_UNKNOWN_FAULT = 2
# In the words of CUDA's runtime, of its driver, and of nvcc.
_NO_KERNEL = re.compile(
    "^.*(no kernel image is available|NO_BINARY_FOR_GPU|Unsupported gpu architecture).*", re.M
)
_ERROR_LINE = re.compile("^(?:error|ERROR|fatal): .*", re.M)
_TORCH_IS_PINNED = (
    "That constraint keeps the image's torch. To have another, name its version in `with`."
)
_FOR_THE_NETWORK = (
    "Check that the package index and the other servers are up and public. "
    "`boot-timeout` is how long a step may make no progress."
)
_REMEDIES = {
    "check": "If no host passes it, change `check`, or choose hosts with `cuda` or `type`.",
    "framework": "Install a build for this CUDA with `with`, `extras` or `install`, choose another "
    "`image`, or choose hosts with `cuda` or `capability`. To test without a GPU, empty `check`.",
    "python": "Set `python`, or an `image` that has the right one.",
    "clone": "Check `repo` and `ref`, or use a live link, which needs no clone.",
    "install": "Add packages with `with` or `extras`, replace the command with `install`, or "
    "choose another `image` or `python`.",
    "build": "Mend `build`, or add what it needs with `with` or `image`.",
}
_SUBJECTS = {
    "framework": "the check of the project's framework",
    "gpu": "its GPU",
    "reuse": "its reuse",
}


def details_of(record: Failed) -> str:
    remedy = _REMEDIES.get(record.step, "")
    if DISK_IS_FULL.search(record.text):
        remedy = MORE_DISK
    elif cuda_libraries.ONE_IS_MISSING.search(record.text):
        remedy = cuda_libraries.REMEDY
    elif record.step in _DOWNLOADING_STEPS and _NETWORK_FAULT.search(record.text):
        remedy = _FOR_THE_NETWORK
    details = f"{record.text}\n{remedy}".strip()
    return f"{details}\n{_TORCH_IS_PINNED}" if "(constraint) torch" in record.text else details


def what_failed(record: Failed) -> str:
    return f"{_SUBJECTS.get(record.step, f'`{record.step}`')} failed"


def lacks_kernels(machine: Machine, record: Failed) -> bool:
    """Whether the code was not built for this GPU, whose generation other offers can avoid."""
    return bool(machine.offer.capability and _NO_KERNEL.search(record.text))


def summary_of(record: Failed) -> str:
    """An installer's last error, or else the line of output above the command's exit status."""
    if found := _NO_KERNEL.search(record.text):
        return found[0][:200]  # torch prints several lines of general advice after this one.
    if record.step in _DOWNLOADING_STEPS and (errors := _ERROR_LINE.findall(record.text)):
        return str(errors[-1][:200])  # Causes and hints may follow it.
    lines = record.text.splitlines()
    return lines[-2] if len(lines) > 2 and lines[0].startswith("$ ") else record.text[-200:]


class FailureClassifier:
    """Counts the failures of one matrix entry, since a repeated failure is not the host's."""

    def __init__(self) -> None:
        self._failures: Counter[tuple[str, str]] = Counter()

    def cause_to_stop(self, machine: Machine, record: Failed, peers: Iterable[Machine]) -> str:
        """Why no other host is worth trying; empty if one is. `peers` run the same job."""
        if lacks_kernels(machine, record):
            return ""
        is_check = record.step in ("check", "framework")
        key = (record.step, re.sub(r"0x\w+|\d{4,}", "", summary_of(record)) if is_check else "")
        self._failures[key] += 1
        # A peer has passed this step if it has reached a phase that this machine has not.
        reached = _BEFORE_ANY_CHECK | set(machine.phases)
        passed = any(set(peer.phases) - reached for peer in peers)
        if DISK_IS_FULL.search(record.text):
            return "" if passed else f"the disk of {machine.name} is full: raise `disk`"
        if is_check and record.blames_host:
            if passed or self._failures[key] < _HOSTS_TO_BLAME_THE_IMAGE:
                return ""
            return (
                f"{what_failed(record)} in the same way on {self._failures[key]} hosts, so the "
                f"image or the install is at fault: {summary_of(record)}"
            )
        if record.step in _DOWNLOADING_STEPS:
            if passed or self._failures[key] < _hosts_to_try(record):
                return ""
        elif record.blames_host:
            return ""
        summary = f": {summary_of(record)}" if is_check else ""
        return f"{what_failed(record)} on {machine.name}{summary}"


def _hosts_to_try(record: Failed) -> int:
    output = record.text.partition("\n")[2]
    if _NETWORK_FAULT.search(output):
        return _HOSTS_FOR_A_NETWORK_FAULT
    # A bad network shows in more ways than can be listed, such as a download that is cut short.
    may_be_the_network = re.search("://|download", output, re.IGNORECASE)
    if record.blames_host or (may_be_the_network and not _PROJECT_FAULT.search(output)):
        return _HOSTS_FOR_AN_UNKNOWN_FAULT
    return 1
