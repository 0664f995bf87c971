"""The edit-and-run loop on a kept machine of the Vast simulator, beside plain pytest."""

import itertools
import time

from benchmarks.processes import simulated_vast
from benchmarks.timing import Figure, table

FILES = 250
COLLECTION_S = 20
KEEP = ("-p", "pytest_remotegpu.plugin", "--remote-gpu", "--remote-gpu-keep=10m")
EDITED = "tests/test_125.py"


def _module(edit):
    """Importing it takes its share of the collection's time, on the CPU."""
    return f"""
        import time, pytest
        until = time.process_time() + {COLLECTION_S / FILES}
        while time.process_time() < until: pass
        @pytest.mark.parametrize("n", range(4))
        def test_edit_{edit}(n): pass
        """


def kept(bench):
    """After a run of the whole suite, edit one of its files and run that file alone."""
    bench.project.write({f"tests/test_{number:03d}.py": _module(0) for number in range(FILES)})
    bench.project.commit()
    edits = itertools.count(1)

    def first_result(*options):
        edit = next(edits)
        bench.project.write({EDITED: _module(edit)})
        began, run = time.monotonic(), bench.start("-v", *options, EDITED)
        while f"test_edit_{edit}[0] PASSED" not in run.output and run.process.poll() is None:
            time.sleep(0.005)
        seconds = time.monotonic() - began
        result = run.finish()
        assert (result.code, result.output.count(" PASSED")) == (0, 4), result
        return Figure(seconds, 0)

    with simulated_vast(bench) as simulator:
        # The image has no plugins, so those of this environment would slow only plain pytest.
        bench.project.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        # The other benchmarks poll faster than the default.
        del bench.project.environment["REMOTE_GPU_POLL"]
        bench.time(4 * FILES, KEEP)
        rented = len(simulator.instances)
        contenders = {"plain pytest": first_result, "kept machine": lambda: first_result(*KEEP)}
        figures = bench.side_by_side(contenders)
        assert len(simulator.instances) == rented, "a new machine was rented"
    plain = figures["plain pytest"].seconds
    rows = [[n, f"{f.seconds:.2f} s", f"{f.seconds - plain:+.2f} s"] for n, f in figures.items()]
    yield table(["Runner", "First result", "Beyond plain pytest"], rows)
