"""Run reports, made up."""


def passed(nodeid, **more):
    place = {"machine": "m0", "gpu": "RTX 4090"}
    return {"nodeid": nodeid, "outcome": "passed", "duration_s": 0.1, **place, **more}


def failure(nodeid, location, **more):
    return passed(nodeid, **{"outcome": "failed", "location": location, "message": "no", **more})


def machine(**more):
    return {
        "id": "m0",
        "provider": "vast",
        "instance": "7001",
        "gpu": "RTX 4090",
        "price_per_hour": 0.15,
        "cost_usd": 0.02,
        "fate": "finished",
        "gone": True,
        "phases": {"pulling": 50.0, "testing": 30.0},
        **more,
    }


def run_report(exit_code, *tests, **more):
    empty = {"job": {}, "problems": [], "machines": []}
    totals = {"exit_code": exit_code, "cost_usd": 0.041, "duration_s": 90.0}
    return {"version": 1, **totals, **empty, "tests": list(tests), **more}


KEY = "k3y-of-the-account"
GREEN = run_report(0, passed("a.py::test"))
RED = run_report(1, failure("a.py::test", ["a.py", 1]))
