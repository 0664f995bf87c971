"""What `keep` must do on every provider that has it."""

import json
import signal

from tests.harness import gate, reached

KEEP = ("--remote-gpu", "--remote-gpu-keep=10m")


def interrupt_then_reuse(project, *options):
    """Two runs share one machine and one build. The second leaves it 4 s to live."""
    held, builds, torn_down = (project.base / name for name in ("held", "builds", "torn down"))
    project.write(
        test_it=f"""
        import pytest
        @pytest.fixture
        def server():
            yield
            open({str(torn_down)!r}, "w").close()
        def test_it(server, cache):
            cache.set("key", 1)
            open("golden.txt", "w").close()
            {gate(held)}
        """
    )
    build = f"--remote-gpu-build=test -e built || {{ touch built; printf x >> {builds}; }}"
    options = (*options, build, "--remote-gpu-check=", "--remote-gpu-lease=30m")
    run = project.start(*KEEP, *options)
    run.wait_for(lambda: reached(held))
    run.process.send_signal(signal.SIGINT)
    first = run.finish()
    assert (first.code, first.report["machines"][0]["fate"]) == (2, "kept"), first
    assert torn_down.exists()
    (row,) = json.loads(project.remotegpu("ps", "--json").output)
    assert (row["run_state"], row["project"]) == ("kept", str(project.path))
    assert 0 < row["left_s"] <= 601

    project.write(
        test_it="""
        import os
        def test_cache(cache): assert os.path.exists("built") and cache.get("key", None) is None
        def test_golden(): open("golden.txt")
        """
    )
    second = project.pytest("--remote-gpu", "--remote-gpu-keep=4s", *options)
    assert (second.code, second.totals) == (1, {"passed": 1, "failed": 1}), second
    assert [each["instance"] for each in second.report["machines"]] == [row["id"]]
    assert (second.report["machines"][0]["fate"], builds.read_text()) == ("kept", "x")
