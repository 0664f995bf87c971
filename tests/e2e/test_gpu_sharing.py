"""Several workers on a card, the `remote_gpu` marker, and the matrix."""

import pytest

from tests.e2e.suites import TORCH, passing
from tests.harness import ALSO_ON_LOGS, BOTH_LINKS, LOGS, SSH, SSH_AND_SLOW_LOGS
from tests.simulators.vast import make_offer


def meeting(folder, name):
    """Source that waits until two processes have come to it."""
    path = str(folder / name)
    return (
        f"import os, time; open({path!r}, 'a').write('x'); "
        f"[time.sleep(0.02) for _ in iter(lambda: os.path.getsize({path!r}) > 1, True)]"
    )


@ALSO_ON_LOGS
def test_a_test_that_is_crowded_out_runs_again_alone(project, remote, tmp_path):
    project.write(
        TORCH,
        test_holder=f"""
        import os, torch
        def test_holds():
            held = torch.ones(600)
            {meeting(tmp_path, "held")}
            {meeting(tmp_path, "tried")}
            assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        """,
        test_large=f"""
        import torch
        def test_crowded():
            {meeting(tmp_path, "held")}
            try: torch.ones(600)
            finally: {meeting(tmp_path, "tried")}
        def test_too_large(): torch.ones(2000)
        """,
    )
    result = remote("-n", "2", "--remote-gpu-shards=1")
    assert (result.code, result.totals) == (1, {"passed": 2, "failed": 1}), result
    assert result.tests["test_crowded"]["ran_alone"]
    assert "flaky" not in result.tests["test_crowded"]
    assert result.tests["test_too_large"]["outcome"] == "failed"
    assert result.report["machines"][0]["workers"] == 2


@pytest.mark.parametrize(
    ("addopts", "config", "typed", "workers"),
    [("-n 3", "", [], 3), ("-n3", "workers = 2", [], 2), ("-nauto", "workers = 2", ["-n0"], 1)],
)
def test_n_means_workers(project, addopts, config, typed, workers):
    text = f"[tool.pytest.ini_options]\naddopts = '{addopts}'\n[tool.remotegpu]\n{config}"
    project.write({**passing(1), "pyproject.toml": text})
    result = project.local("-p", "xdist.plugin", *typed)
    assert (result.code, result.report["machines"][0]["workers"]) == (0, workers), result


def test_an_exclusive_test_has_the_machine_to_itself(project, remote, tmp_path):
    body = f"""
        import glob, os, pytest
        @pytest.fixture(scope="session", autouse=True)
        def present():
            path = {str(tmp_path)!r} + f"/present-{{os.getpid()}}"
            open(path, "w")
            yield
            os.remove(path)
        def test_shared(): {meeting(tmp_path, "both")}
        @pytest.mark.remote_gpu(exclusive=True)
        def test_alone(): assert len(glob.glob({str(tmp_path)!r} + "/present-*")) == 1
    """
    project.write(test_a=body, test_b=body)
    result = remote("--remote-gpu-workers=2", "--remote-gpu-shards=1", "--strict-markers")
    assert (result.code, result.totals) == (0, {"passed": 4}), result


MARKED = """
    import os, pytest
    def test_cheap(): pass
    @pytest.mark.remote_gpu(vram="40GB")
    def test_large(): pass
    @pytest.mark.remote_gpu(count=2, capability=(8, 9))
    def test_two_cards(): assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1"
    @pytest.mark.remote_gpu(vram=999)
    def test_impossible(): pass
    @pytest.mark.remote_gpu(vrma=4)
    def test_typo(): pass
"""


@BOTH_LINKS
def test_a_marker_gets_its_test_a_machine_that_fits(project, sim, link):
    sim.offers.append(make_offer(900, num_gpus=2, dph_base=0.5))
    project.write(test_it=MARKED)
    project.push()
    result = project.pytest(*link, "--strict-markers", "--remote-gpu-shards=1")
    found = {name: (test["outcome"], test["gpu"]) for name, test in result.tests.items()}
    assert found == {
        "test_cheap": ("passed", "RTX 3060"),
        "test_large": ("passed", "A100 SXM4"),
        "test_two_cards": ("passed", "RTX 4090"),
        "test_impossible": ("error", None),
        "test_typo": ("error", "RTX 3060"),
    }, result
    assert "its marker needs vram=999" in result.tests["test_impossible"]["cause"]
    assert "Write the marker like" in result.tests["test_typo"]["message"]
    assert len(sim.instances) == 3
    assert not sim.billing()


def test_machines_that_lack_what_their_offers_claim_use_up_the_retries(project, sim):
    project.write(test_it=MARKED)
    # The test's own view of the cards is what counts.
    options = ("--remote-gpu-env=CUDA_VISIBLE_DEVICES=0", "--remote-gpu-retries=1")
    sim.offers += [make_offer(900 + number, num_gpus=2) for number in range(5)]
    result = project.pytest(*SSH, *options, "-k", "two_cards")
    assert (result.code, len(sim.instances)) == (3, 3), result
    assert "it has only 1 x NVIDIA" in result.tests["test_two_cards"]["cause"]


def test_a_marker_does_not_lift_max_price(project, sim):
    project.write(test_it=MARKED)
    result = project.pytest(*SSH, "--remote-gpu-max-price=0.2", "-k", "cheap or large")
    assert (result.code, result.totals) == (3, {"passed": 1, "error": 1}), result
    assert "no offer meets max-price=0.2" in result.tests["test_large"]["cause"]


def test_a_skipped_test_needs_no_machine_that_fits(project):
    marks = "@pytest.mark.skip\n@pytest.mark.remote_gpu(vram=999)"
    project.write(test_it=f"import pytest\n{marks}\ndef test_it(): pass")
    result = project.local()
    assert (result.code, result.totals) == (0, {"skipped": 1}), result


def test_the_marker_is_harmless_in_a_plain_run(project):
    project.write(test_it=MARKED)
    assert project.pytest("--strict-markers", "-k", "not two_cards").code == 0


def test_each_worker_gets_its_own_card(project, sim, tmp_path):
    sim.offers.append(make_offer(900, num_gpus=2, dph_base=0.5))
    body = f"""
        import os
        def test_it(record_property):
            {meeting(tmp_path, "both")}
            record_property("card", int(os.environ["CUDA_VISIBLE_DEVICES"]))
    """
    project.write(test_a=body, test_b=body)
    result = project.pytest(*SSH, "--remote-gpu-count=2", "--remote-gpu-shards=1")
    assert sorted(test["numbers"]["card"] for test in result.report["tests"]) == [0, 1], result


@pytest.mark.parametrize(
    ("link", "size", "workers", "views"),
    [
        (SSH, "all", 1, {None}),
        (LOGS, "2", 2, {"0,1", "2,3"}),
        pytest.param(SSH, "3", 1, {"0,1,2"}, marks=pytest.mark.slow),
    ],
    ids=["all", "pairs", "one idle"],
)
def test_gpus_per_worker(project, sim, tmp_path, link, size, workers, views):
    sim.offers.append(make_offer(900, num_gpus=4, dph_base=0.5))
    body = f"""
        import os
        # As a suite does that chooses its cases on import.
        VIEW = os.environ.get("CUDA_VISIBLE_DEVICES")
        def test_it():
            {meeting(tmp_path, "both") if workers > 1 else ""}
            open({str(tmp_path / "views")!r}, "a").write(f"{{VIEW}} ")
    """
    project.write(test_a=body, test_b=body)
    project.push()
    args = ("--remote-gpu-count=4", f"--remote-gpu-gpus-per-worker={size}", "--remote-gpu-shards=1")
    result = project.pytest(*link, *args)
    assert (result.code, result.report["machines"][0]["workers"]) == (0, workers), result
    assert set((tmp_path / "views").read_text().split()) == set(map(str, views))
    assert str(result.report["job"]["settings"]["gpus-per-worker"]) == size
    assert ("no worker sees 1 of each machine's 4 GPUs" in result.output) == (size == "3")


@pytest.mark.parametrize(
    ("size", "words"), [("2", "Add --remote-gpu-count=2"), ("0", "from 1 to 16, or all")]
)
def test_gpus_per_worker_that_cannot_be(project, sim, size, words):
    project.write(passing(1))
    result = project.pytest(*SSH, f"--remote-gpu-gpus-per-worker={size}")
    assert (result.code, words in result.output, sim.instances) == (4, True, []), result


@SSH_AND_SLOW_LOGS
def test_a_matrix_runs_the_suite_on_each_model(project, sim, link):
    project.write(
        test_it="""
        import subprocess
        def test_anywhere(): pass
        def test_picky(): assert b"3090" not in subprocess.check_output(["nvidia-smi", "-L"])
        """
    )
    project.push()
    result = project.pytest(*link, "--remote-gpu-matrix=RTX 3090,a100,H100,rtx-3090")
    found = [(t["model"], t["gpu"], t["outcome"]) for t in result.report["tests"]]
    assert sorted(found, key=str) == [
        ("H100", None, "error"),
        ("RTX 3090", "RTX 3090", "failed"),
        ("RTX 3090", "RTX 3090", "passed"),
        *[("a100", "A100 SXM4", "passed")] * 2,
    ], result
    assert "FAILED test_it.py::test_picky [RTX 3090]" in result.output
    assert "1 file did not run on H100: no offer meets type=H100" in result.output
    assert {"test_picky [a100]", "test_picky [RTX 3090]"} < {case[1] for case in result.cases}
    assert (result.code, len(sim.instances), sim.billing()) == (1, 2, [])
    last_failed = (project.path / ".pytest_cache/v/cache/lastfailed").read_text()
    assert '"test_it.py::test_picky"' in last_failed
    assert "[" not in last_failed


def test_a_model_without_offers_makes_a_passing_matrix_incomplete(project, sim):
    project.write(passing(1))
    result = project.pytest(*SSH, "--remote-gpu-matrix=H100,4090")
    assert (result.code, result.totals) == (3, {"passed": 2, "error": 1}), result


def test_pytest_benchmarks_numbers_reach_the_report(project):
    project.write(test_it="def test_it(benchmark): benchmark.pedantic(sum, ([1],), rounds=3)")
    result = project.local("-p", "pytest_benchmark.plugin", "-n2")
    assert result.tests["test_it"]["numbers"]["benchmark median (s)"] > 0, result
