"""GPUs that are bad, go bad or go unused, and tests that hang or pass only sometimes."""

import pytest

from tests.e2e.suites import TORCH
from tests.harness import ALSO_ON_LOGS, LOCAL, SSH, gate, reached
from tests.simulators.vast import make_offer

USES_THE_GPU = "import torch\ndef test_it(): torch.ones(1)\n"


@pytest.fixture(autouse=True)
def _torch(project):
    project.write(TORCH)


def test_a_cpu_build_stops_the_run_with_the_remedy(project, sim):
    project.write(test_it=USES_THE_GPU)
    result = project.pytest(*SSH, "--remote-gpu-env=STANDIN_TORCH=cpu")
    assert (result.code, result.totals, len(sim.instances)) == (3, {"error": 1}, 1), result
    assert "torch 2.99+cpu is built for the CPU only" in result.cases[0][2][0][1]
    assert "Install a build for this CUDA" in result.output
    assert not sim.billing()


def test_local_can_be_given_the_probe(project):
    project.write(test_it="def test_it(): pass")
    result = project.local("--remote-gpu-check=auto", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.code, result.totals) == (3, {"error": 1}), result
    assert "The NVIDIA driver cannot be loaded" in result.output or "cuInit failed" in result.output


def test_the_same_failure_on_several_hosts_blames_the_image(project, sim):
    project.write(test_it=USES_THE_GPU)
    options = ("--remote-gpu-env=STANDIN_TORCH=broken", "--remote-gpu-retries=9")
    result = project.pytest(*SSH, *options)
    assert (result.code, len(sim.instances)) == (3, 3), result
    assert "on 3 hosts, so the image or the install is at fault" in result.output
    assert "CUBLAS_STATUS_NOT_INITIALIZED" in result.output
    assert not sim.billing()


def test_a_gpu_without_kernels_costs_one_machine_of_its_generation(project, sim):
    project.write(test_it=USES_THE_GPU)
    sim.offers[:] = [make_offer(n, gpu_name="RTX 5060 Ti", dph_base=0.05) for n in range(5)]
    sim.offers.append(make_offer(9, gpu_name="RTX 3060", dph_base=0.08))
    result = project.pytest(*SSH, "--remote-gpu-env=STANDIN_TORCH=cu126")
    assert (result.code, [each.offer["compute_cap"] for each in sim.instances]) == (0, [1200, 860])
    assert "no kernel image" in result.report["machines"][0]["fate"]


@pytest.mark.parametrize("symptom", ["torch.ones(1)", "pytest.skip('no card')"])
def test_a_gpu_that_drops_out_is_a_lost_machine(project, sim, tmp_path, symptom):
    project.write(
        test_it=f"""
        import os, pathlib, pytest, torch
        def test_before(): pass
        def test_during():
            if not os.path.exists({str(tmp_path / "once")!r}):
                open({str(tmp_path / "once")!r}, "w")
                (pathlib.Path.home() / "gpu-lost").touch()
                {symptom}
        def test_after(): torch.ones(1)
        """
    )
    result = project.pytest(*SSH)
    assert (result.code, result.totals) == (0, {"passed": 3}), result
    assert [test["machine"] for test in result.tests.values()] == ["m0", "m1", "m1"]
    assert "its GPU failed" in result.report["machines"][0]["fate"]
    assert "No test used the GPU" not in result.output


def test_a_run_of_skips_alone_is_incomplete_where_check_is_on(project):
    project.write(
        test_module="import pytest\npytest.importorskip('triton_missing')",
        test_marked="import pytest\n@pytest.mark.skip(reason='needs CUDA')\ndef test_it(): pass",
    )
    assert project.local().code == 0
    result = project.local("--remote-gpu-check=true")
    assert (result.code, result.totals) == (3, {"skipped": 2}), result
    assert "1 x needs CUDA" in result.output
    assert "1 x could not import 'triton_missing'" in result.report["problems"][0]
    assert project.local("--remote-gpu-check=true", "test_module.py").code == 3


def test_an_unused_gpu_and_too_few_cards_are_pointed_out(project):
    project.write(
        test_it="""
        import pytest, sys
        def test_untouched(): assert "torch" not in sys.modules
        def test_still(): assert "torch" not in sys.modules
        def test_ranks(): pytest.skip("needs at least 2 GPUs")
        """
    )
    result = project.local("--remote-gpu-check=true")
    assert (result.code, result.totals) == (0, {"passed": 2, "skipped": 1}), result
    assert "No test used the GPU" in result.output
    assert "1 test skipped for want of more GPUs" in result.output
    assert "--remote-gpu-gpus-per-worker=all" in result.output
    again = project.local("--remote-gpu-gpus-per-worker=all")
    assert "all of its machine's GPUs; --remote-gpu-count asks for more" in again.output


def test_a_sticky_error_fails_the_test_that_caused_it(project, remote):
    project.write(
        test_it="""
        import pytest, torch
        def test_small(): torch.ones(30)
        def test_silent(): torch.launch_bad_kernel()
        def test_large(): torch.ones(700)
        def test_loud(): torch.launch_bad_kernel(); torch.ones(1)
        def test_after_loud(): torch.ones(1)
        @pytest.mark.xfail
        def test_known(): torch.launch_bad_kernel(); torch.ones(1)
        def test_after_known(): torch.ones(5)
        """
    )
    result = remote()
    assert result.totals == {"passed": 4, "failed": 2, "xfailed": 1}, result
    assert "illegal memory access" in result.tests["test_silent"]["message"]
    assert result.tests["test_loud"]["outcome"] == "failed"
    peaks = [result.tests[f"test_{name}"]["peak_memory_mb"] for name in ("small", "large")]
    assert peaks == [30, 700]
    assert result.suite.tests == 7


def test_the_driver_tells_of_any_frameworks_sticky_error(project, sim):
    project.write(
        test_it="""
        import ctypes
        def start():
            cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            cuda.cuInit(0)
            cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            cuda.cuCtxSetCurrent(context)
            return cuda
        def test_not_started(): pass
        def test_still_not():
            assert ctypes.CDLL("libcuda.so.1").cuCtxSynchronize() == 3
        def test_culprit(): start().simulate_bad_kernel()
        def test_contained(): start().simulate_sticky_error(226)
        def test_tensor_memory_leak(): start().simulate_sticky_error(721)
        def test_next(): assert start().cuCtxSynchronize() == 0
        """
    )
    result = project.pytest(*SSH)
    assert result.totals == {"passed": 3, "failed": 3}, result
    assert "CUDA error 700" in result.tests["test_culprit"]["message"]
    assert "No test used the GPU" not in result.output


def test_a_timeout_shows_the_stack_and_kills_the_children(project, tmp_path):
    project.write(
        test_it=f"""
        import contextlib, ctypes, os, subprocess, time
        def holds_the_gil(): ctypes.PyDLL(None).sleep(1000)
        def test_hangs():
            pids = [subprocess.Popen(["sleep", "1000"], start_new_session=True).pid, os.fork()]
            if not pids[1]:
                os.setsid()
                time.sleep(1000)
            open({str(tmp_path / "pids")!r}, "w").write(" ".join(map(str, pids)))
            holds_the_gil()
        def test_children_are_gone():
            for pid in open({str(tmp_path / "pids")!r}).read().split():
                with contextlib.suppress(OSError):
                    while ") Z" not in open(f"/proc/{{pid}}/stat").read(): time.sleep(0.02)
        """
    )
    result = project.local("--remote-gpu-test-timeout=5")
    assert list(result.outcomes.values()) == ["failed", "passed"], result
    assert "hit the test-timeout of 5 s" in result.output
    assert "line 2 in holds_the_gil" in result.output
    assert "_pytest" not in result.tests["test_hangs"]["details"]


@ALSO_ON_LOGS
def test_reruns_get_a_fresh_process_and_the_whole_card(project, remote, tmp_path):
    project.write(
        test_it=f"""
        import os, pytest, torch
        def attempt(name):
            with open({str(tmp_path)!r} + "/" + name, "a+") as file:
                print(os.getpid(), file=file)
                file.seek(0)
                return len(set(file))
        def test_hog():
            hoard = torch.ones(900)
            assert not attempt("hog"), "the real failure"
        def test_flaky(): assert attempt("flaky") == 2, "bad luck"
        def test_then_skips():
            assert attempt("skips") > 1
            pytest.skip()
        def test_whole_card(): torch.ones(1000)
        """
    )
    result = remote("--remote-gpu-reruns=2")
    assert (result.code, result.totals) == (1, {"failed": 2, "passed": 2}), result
    assert len(set((tmp_path / "hog").read_text().split())) == 3
    assert "out of memory" not in result.output
    assert "attempt 2, on m0" in result.output
    assert "FLAKY test_it.py::test_flaky - failed on m0" in result.output
    assert "bad luck" in result.tests["test_flaky"]["flaky"][0]["message"]
    assert (result.suite.tests, result.suite.failures) == (4, 2)


def test_a_rerun_does_not_hide_what_a_shared_fixture_finds_at_its_end(project):
    project.write(
        test_it="""
        import pytest
        @pytest.fixture(scope="module")
        def handles():
            yield (held := [])
            assert not held, "leaked"
        def test_leaks(handles): handles.append(1)
        def test_last(handles): pass
        """
    )
    result = project.local("--remote-gpu-reruns=1")
    assert (result.code, result.tests["test_last"]["outcome"]) == (1, "error"), result


def test_a_skip_after_running_out_of_memory_does_not_outweigh_an_earlier_failure(project):
    project.write(
        test_it="""
        import os, pytest
        def test_it():
            os.mkdir(f"attempts/{len(os.listdir('attempts'))}")
            assert os.path.exists("attempts/1"), "real"
            assert os.path.exists("attempts/2"), "CUDA out of memory"
            pytest.skip()
        """
    )
    (project.path / "attempts").mkdir()
    result = project.local("--remote-gpu-workers=2", "--remote-gpu-reruns=1")
    assert (result.code, len(list(project.path.glob("attempts/*")))) == (1, 3), result
    assert "real" in result.tests["test_it"]["message"]


def test_a_rerun_goes_to_another_machine_that_is_up(project, tmp_path):
    busy, over = tmp_path / "busy", tmp_path / "over"
    project.write(
        test_a=f"""
        import os, time
        def test_bad_host():
            while not os.path.exists({f"{busy}.reached"!r}): time.sleep(0.02)
            assert os.path.exists({str(busy)!r})
        def test_next(): {gate(over)}
        """,
        test_b=f"def test_busy(): {gate(busy)}",
    )
    run = project.start(*LOCAL, "--remote-gpu-reruns=1", "--remote-gpu-shards=2", "-x", "-v")
    run.wait_for(lambda: reached(over))
    over.touch()
    run.wait_for(lambda: "test_next PASSED" in run.output)
    busy.touch()
    result = run.finish()
    assert (result.code, result.totals) == (0, {"passed": 3}), result
    test = result.tests["test_bad_host"]
    assert test["machine"] != test["flaky"][0]["machine"]
