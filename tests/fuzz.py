"""Mutation fuzzing of all that reads a machine's bytes: `python -m tests.fuzz ROUNDS`.

Honest journals are damaged, then framed correctly, so that the damage gets past the checksums.
"""

import copy
import json
import random
import sys
import zlib

from pytest_remotegpu.core.decode import Validator
from pytest_remotegpu.core.records import Collected, Item, Result
from pytest_remotegpu.errors import ProtocolError
from pytest_remotegpu.frontend import reports as rebuild
from pytest_remotegpu.links.decoding import FrameDecoder, LineSplitter, StreamDecoder
from pytest_remotegpu.protocol.frames import encode_frame
from pytest_remotegpu.protocol.journal import encode_line

WARNING = {"message": "m", "category": "W", "path": "a.py", "line": 1, "source": "s"}
WARNING |= {"when": "runtest", "nodeid": "a.py::t"}
FAILURE = {"when": "call", "outcome": "failed", "ms": 1, "traceback": "E", "crash": ["a", 1, "m"]}
FAILURE |= {"sections": [["out", "x"]], "status": ["failed", "F", "BAD"], "subtest": "s"}
SKIP = {"when": "teardown", "outcome": "skipped", "skip": ["a", 1, "r"], "keywords": ["skip"]}
SKIP |= {"repeats": 1, "properties": [["k", 1.5]], "wasxfail": "why"}
COLLECTED = {"t": "collected", "w": 0, "file": "a.py", "digest": "0" * 16, "ms": 1, "listed": True}
JOURNAL = [
    {"t": "hello"},
    {"t": "facts", "root": "/root/project", "cards": [["A", 24564, 8.9]]},
    {"t": "log", "step": "install", "text": "t"},
    {"t": "phase", "name": "installing"},
    {"t": "files", "w": 0, "values": ["a.py"]},
    {"t": "discovered", "workers": 1, "header": ["h"], "empty_code": 5, "skipped_files": 0},
    {
        "t": "tests",
        "w": 0,
        "rows": [
            ["a.py::t", 1, {"group": "g", "needs": [24.0, 2, 8.9, True], "tree": [["<Dir>", "d"]]}]
        ],
    },
    {"t": "reports", "w": 0, "values": [{"when": "collect", "outcome": "skipped", "nodeid": "a"}]},
    {**COLLECTED, "count": 1, "deselected": 0, "failed_before": [[0, 1]]},
    {"t": "pass", "w": 0, "p": 0, "ms": [0, 1, 0]},
    {"t": "reports", "w": 0, "values": [FAILURE, SKIP]},
    {"t": "warnings", "w": 0, "values": [WARNING]},
    {"t": "result", "w": 0, "p": 0, "mb": 5, "numbers": [["n", 0.5]], "crowded": True},
    {"t": "yielded", "w": 0, "positions": [[0, 2]]},
    {"t": "closing", "summary": "s", "properties": [["a", "b"]], "warnings": [WARNING]},
    {"t": "coverage", "path": "a.py", "points": [[1, 2]]},
    {"t": "artifact", "path": "a/b", "offset": 0, "data": "AAAA"},
    {"t": "bad_exit", "file": "a.py", "text": "t", "code": 1},
    {"t": "aborted", "reason": "exit", "text": "t", "code": None},
    {"t": "failed", "step": "install", "text": "t", "host": False},
    {"t": "end"},
]
ODD = [None, True, 0, -1, 2**70, 1e308, float("nan"), "", "\0", "\ud800", "../x", "::a::", "é"]
ODD += [[], [[]], [0], [None] * 3, {}, {"t": "end"}, "passed", "skipped", "rerun", "collect"]


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def damaged(rng):
    journal = copy.deepcopy(JOURNAL)
    for _ in range(rng.randint(1, 3)):
        container, key = rng.choice([*places(journal)])
        other, other_key = rng.choice([*places(JOURNAL)])
        if rng.random() < 0.25:
            del container[key]
        else:
            container[key] = copy.deepcopy(rng.choice([rng.choice(ODD), other[other_key]]))
    bodies = [bytearray(json.dumps(record).encode()) for record in journal]
    if rng.random() < 0.2:
        body = rng.choice(bodies)
        body[rng.randrange(len(body))] = rng.randrange(256)
    return [bytes(body) for body in bodies]


def through_a_link(bodies, rng):
    if rng.random() < 0.5:
        data = b"".join(encode_line(number, body) for number, body in enumerate(bodies, 1))
        return map(StreamDecoder().body_of, LineSplitter().feed(data))
    compressor = zlib.compressobj()
    data = compressor.compress(b"\n".join([*bodies, b""])) + compressor.flush(zlib.Z_SYNC_FLUSH)
    frames = [encode_frame(0, n // 273, data[n : n + 273]) for n in range(0, len(data), 273)]
    rng.shuffle(frames)
    return FrameDecoder().feed("\n".join(frames))


def fuzz(seed, rounds):
    """Returns how many journals were accepted and refused. Any other exception is a finding."""
    rng, refused = random.Random(seed), 0
    for _ in range(rounds):
        validator = Validator("/project", str, 1 << 20)
        try:
            for record in map(validator.read, through_a_link(damaged(rng), rng)):
                if isinstance(record, Result):
                    for report in record.reports:
                        rebuild.phase_report(Item("a.py::t"), report, []).longreprtext.encode()
                    for warned in record.warnings:
                        str(rebuild.warning_message(warned)).encode()
                elif isinstance(record, Collected) and record.listing:
                    for report in record.listing.reports:
                        rebuild.collect_report(report).longreprtext.encode()
        except ProtocolError:
            refused += 1
    return rounds - refused, refused


if __name__ == "__main__":
    print("{} accepted, {} refused, no other exception".format(*fuzz(1, int(sys.argv[1]))))
