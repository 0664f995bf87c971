"""Runs a project three ways, and says how the runs differ from what they must be."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from xml.etree import ElementTree

from tests.differential.generate import CRASH_VARIABLE, generate
from tests.harness import LOCAL, PROVIDER_URLS

# A forked copy that returns into plain pytest would write the JUnit file too, as its last act.
_ONLY_THE_PARENT_WRITES = """
import os, pytest
PID = os.getpid()
@pytest.hookimpl(tryfirst=True, wrapper=True)
def pytest_runtest_protocol(item):
    result = yield
    if os.getpid() != PID:
        os._exit(int(bool(item.session.testsfailed)))
    return result
"""


@dataclass
class Run:
    code: int
    # Each test's id with its outcome, in order. None if pytest wrote no JUnit file.
    results: list | None
    output: str

    @property
    def ids(self):
        return Counter(name for name, _ in self.results or ())


def read_junit(path):
    if not path.exists():
        return None
    results = []
    for case in ElementTree.parse(path).iter("testcase"):
        if case.get("name") in (None, "internal"):
            continue
        name = re.sub("0x[0-9a-f]{12}", "0x", f"{case.get('classname')}::{case.get('name')}")
        tags = {each.tag for each in case} & {"failure", "error", "skipped"}
        # pytest gives a second case to a failure's teardown error, and we do not.
        if results and results[-1] == (name, {"failure"}) and tags == {"error"}:
            tags |= results.pop()[1]
        results.append((name, tags))
    return results


def run(made, folder, python, *args):
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in {**made.files, "../site/plain_only.py": _ONLY_THE_PARENT_WRITES}.items():
        (folder / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "project" / name).write_text(text)
    environment = {
        **PROVIDER_URLS,
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **({CRASH_VARIABLE: "1"} if args else {"PYTHONPATH": str(folder / "site")}),
    }
    ours = ["-p", "pytest_remotegpu.plugin", *LOCAL, "--remote-gpu-timeout=3m", *args]
    pytest = os.path.join(os.path.dirname(python), "pytest")
    command = [pytest, *(ours if args else ["-p", "plain_only"]), *made.args]
    done = subprocess.run(
        [*command, f"--junitxml={folder / 'junit.xml'}"],
        cwd=folder / "project",
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    return Run(done.returncode, read_junit(folder / "junit.xml"), done.stdout)


def one_worker_differs(made, plain, ours):
    if ours.code != plain.code:
        yield f"exit code {ours.code}, where plain pytest has {plain.code}"
    if plain.results is None or "unwritten" in made.traits:
        return
    results, expected = ours.results or [], plain.results
    if "INTERNALERROR" in plain.output:
        # We name as errors the test that the internal error has cut short, and those after it.
        expected = expected[:-1]
        results = results[: len(expected)]
    if results != expected:
        yield f"results {results}, where plain pytest has {expected}"


def several_workers_differ(made, plain, ours):
    if not ours.code and plain.code and "whole" not in made.traits:
        yield f"exit code 0, where plain pytest has {plain.code}"
    if ours.code and not plain.code and not made.traits & {"whole", "session"}:
        yield f"exit code {ours.code}, where plain pytest has 0"
    # A `pytest.exit` in the last teardown can give code 0 to an internal error.
    may_stop = (ours.code or "INTERNALERROR" in plain.output) and "stops" in made.traits
    if (missing := plain.ids - ours.ids) and not (may_stop or "whole" in made.traits):
        yield f"no result for {sorted(missing)}"
    # Where plain pytest has stopped early, other workers may have run later tests by then.
    both_broke = "INTERNALERROR" in plain.output and "had an internal error" in ours.output
    has_stopped = "stops" in made.traits or both_broke
    if not has_stopped and plain.results and (extra := ours.ids - plain.ids):
        yield f"more results than in plain pytest: {sorted(extra)}"


def differences(seed, folder, python=sys.executable, extra=()):
    """Returns plain pytest's exit code, and each difference with the output of its run."""
    made = generate(seed)
    plain = run(made, folder, python)
    one = run(made, folder, python, "--remote-gpu-shards=1", *extra)
    several = run(made, folder, python, *made.split, *extra)
    found = [(f"one worker: {text}", one.output) for text in one_worker_differs(made, plain, one)]
    texts = several_workers_differ(made, plain, several)
    return plain.code, found + [(f"several workers: {text}", several.output) for text in texts]
