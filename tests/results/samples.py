"""Run reports to read, and a way to run a command in this process."""

import json

from pytest_remotegpu.cli import main


def entry(name, outcome="passed", seconds=0.0, **more):
    nodeid = name if ".py" in name else f"tests/test_a.py::{name}"
    fields = {"nodeid": nodeid, "outcome": outcome, "duration_s": seconds}
    return {**fields, "machine": "m0", "gpu": "RTX 3090", **more}


def not_run(name, **more):
    return entry(name, "error", machine=None, gpu=None, cause="not run: no offers", **more)


def machine(name, phases, **more):
    return {"id": name, "provider": "vast", "fate": "finished", "phases": phases, **more}


def report(*tests, **more):
    failed = any(each["outcome"] in ("failed", "error") for each in tests)
    totals = {"exit_code": int(failed), "cost_usd": 0.0, "duration_s": 1.0}
    return {"version": 1, **totals, "job": {}, "tests": list(tests), "machines": [], **more}


def save(path, content):
    if isinstance(content, dict):
        content = json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def command(capsys, *args):
    code = main(list(map(str, args)))
    output = capsys.readouterr()
    return code, output.out + output.err
