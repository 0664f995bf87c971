"""How many hosts are tried before a failed install ends the run."""

import itertools
from types import SimpleNamespace

import pytest

from pytest_remotegpu.core.fleet.failures import FailureClassifier, details_of, summary_of
from pytest_remotegpu.core.fleet.machine import Phase
from pytest_remotegpu.core.model import Offer
from pytest_remotegpu.core.records import Failed

# What pip 26 and uv 0.13 print for a port that never accepts, and for one that is closed.
PIP_TIMEOUT = (
    "WARNING: Retrying after connection broken by 'ConnectTimeoutError(<HTTPConnection>, "
    "'Connection to 127.0.0.1 timed out. (connect timeout=15)')': /simple/six/\n"
    "ERROR: No matching distribution found for six"
)
UV_REFUSED = "error: Failed to fetch: `http://127.0.0.1:9/six/`\n  cause: Connection refused"


def machine(*phases):
    phases = dict.fromkeys([Phase.INSTALLING, *phases], 0.0)
    return SimpleNamespace(name="m0", offer=Offer("1", "host", "RTX 3060"), phases=phases)


def failure(output):
    return Failed("install", f"$ pip install six\n{output}\nThe command exited with code 1.", False)


@pytest.mark.parametrize(
    ("output", "hosts", "remedy"),
    [
        (PIP_TIMEOUT, 3, "package index"),
        (UV_REFUSED, 3, "package index"),
        ("Downloading six.whl\nERROR: THESE PACKAGES DO NOT MATCH THE HASHES", 2, "`with`"),
        ("Downloading six.whl\nERROR: ResolutionImpossible", 1, "`with`"),
        ("make: *** Error 1", 1, "`with`"),
        ("k.cu:1:10: fatal error: cublas_v2.h: No such file or directory", 1, "whole toolkit"),
        ("/usr/bin/ld: cannot find -lcusparse: No such file or directory", 1, "whole toolkit"),
        ("links to:\n\n    CUDA::cublasLt\n\n  but the target was not found.", 1, "whole toolkit"),
        ("k.cu:1:10: fatal error: mine.h: No such file or directory", 1, "`with`"),
        ("Downloading six.whl\n[Errno 28] No space left on device", 1, "Raise `disk`"),
    ],
)
def test_the_number_of_hosts_follows_the_output(output, hosts, remedy):
    classifier, record = FailureClassifier(), failure(output)
    causes = (classifier.cause_to_stop(machine(), record, [machine()]) for _ in range(9))
    assert len([*itertools.takewhile(lambda cause: not cause, causes)]) + 1 == hosts
    assert remedy in details_of(record).splitlines()[-1]


@pytest.mark.parametrize(
    ("output", "summary"),
    [
        (
            "error: Failed to download `six`\n  cause: dns error\n\nhint: a needs it",
            "error: Failed",
        ),
        ("ERROR: first\nERROR: last\n\n[notice] A new release of pip is available", "ERROR: last"),
        ("Building\nmake: *** Error 1", "make: *** Error 1"),
    ],
)
def test_a_failed_install_is_summed_up_by_its_error(output, summary):
    assert summary_of(failure(output)).startswith(summary)


def test_once_a_machine_has_installed_every_failure_is_the_hosts():
    classifier, peers = FailureClassifier(), [machine(Phase.TESTING)]
    for output in [PIP_TIMEOUT] * 5 + ["make: *** Error 1"]:
        assert not classifier.cause_to_stop(machine(), failure(output), peers)
