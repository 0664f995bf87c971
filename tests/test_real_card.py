"""What only a real GPU can show. These skip without one, or without a CUDA build of torch."""

import functools
import subprocess
import sys

import pytest

from pytest_remotegpu.agent.setup import probe
from tests.e2e.test_packing import meeting


@functools.cache
def has_a_card():
    command = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    return not subprocess.run(command, capture_output=True).returncode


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
    result = project.local("--remote-gpu-check=true")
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
