"""A large tree on its way to a host of provider `ssh`, beside tar through the same sshd."""

import shutil
import subprocess
import time

from benchmarks.timing import Figure, table
from tests.simulators.image import Image
from tests.simulators.login import OwnHosts

FILES = 200_000


def upload(bench):
    """200,000 committed files of about 300 bytes, in 2,000 folders."""
    project = bench.project
    project.write({f"data/{n // 100}/{n}.txt": f"line {n}\n" * 25 for n in range(FILES)})
    last = f"data/{FILES // 100 - 1}/{FILES - 1}.txt"
    project.write({"tests/test_it.py": f"def test_it(): open({last!r}).close()"})
    project.commit()
    target = bench.folder / "unpacked"

    def tar():
        target.mkdir()
        began = time.monotonic()
        command = f"tar -c --exclude=.git . | ssh host tar -xC {target}"
        subprocess.run(command, shell=True, cwd=project.path, env=project.environment, check=True)
        seconds = time.monotonic() - began
        assert sum(1 for _ in target.glob("data/*/*")) == FILES
        shutil.rmtree(target)
        return Figure(seconds, 0)

    def ours():
        began = time.monotonic()
        run = project.start("--remote-gpu", "--remote-gpu-provider=ssh", "-v", "tests")
        run.wait_for(lambda: " PASSED" in run.output)
        seconds = time.monotonic() - began
        result = run.finish()
        assert result.code == 0, result
        phases.append(result.report["machines"][0]["phases"])
        return Figure(seconds, 0)

    phases = []
    with OwnHosts(bench.folder / "hosts", Image(bench.folder / "images"), "host") as hosts:
        project.environment.update(hosts.env())
        figures = bench.side_by_side(
            {"tar through ssh": tar, "remotegpu, to its first result": ours}
        )
    base = figures["tar through ssh"].seconds
    rows = [[n, f"{f.seconds:.1f} s", f"{f.seconds / base:.2f}"] for n, f in figures.items()]
    yield table(["Sender", "Time", "x tar"], rows)
    yield f"The machine's phases in the last round, in seconds: {phases[-1]}"
