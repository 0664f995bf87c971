"""Mutation fuzzing of all that reads a machine's bytes: `python -m tests.fuzz ROUNDS`.

Honest journals are damaged, then framed correctly, so that the damage gets past the checksums.
"""

import base64
import copy
import json
import random
import sys
import zlib

from pytest_remotegpu.core.decode import Validator
from pytest_remotegpu.core.records import Collected, Result
from pytest_remotegpu.errors import ProtocolError
from pytest_remotegpu.frontend.reporting import reports as rebuild
from pytest_remotegpu.links.decoding import FrameDecoder, LineSplitter, StreamDecoder
from pytest_remotegpu.protocol.frames import encode_frame
from pytest_remotegpu.protocol.items import Item
from pytest_remotegpu.protocol.journal import encode_line

WARNING = {"message": "m", "category": "W", "path": "a.py", "line": 1, "source": "s"}
WARNING |= {"when": "runtest", "nodeid": "a.py::t"}
FAILURE = {"when": "call", "outcome": "failed", "ms": 1, "traceback": "E", "crash": ["a", 1, "m"]}
FAILURE |= {"sections": [["out", "x"]], "status": ["failed", "F", "BAD"], "subtest": "s"}
FAILURE |= {"extras": ['{"format_type": "json", "content": [1]}'], "details": '{"metadata": {}}'}
SKIP = {"when": "teardown", "outcome": "skipped", "skip": ["a", 1, "r"], "keywords": ["skip"]}
SKIP |= {"repeats": 1, "properties": [["k", 1.5]], "wasxfail": "why"}
COLLECTED = {"t": "collected", "w": 0, "file": None, "digest": "0" * 16, "ends": False}
COLLECTED["listing"] = {"count": 1, "deselected": 0, "header": ["h"], "notes": ["n"]}
STOP = {"reason": "exit", "text": "t", "at_end": False, "before": 0}
STATUS = {"code": 1, "implied": 0, "idle": False, "stop": STOP}
EXTRA = {"ties": ["g"], "needs": [24.0, 2, 8.9, True], "tree": [["<Dir>", "d"]]}


def part(kind, *values):
    return {"t": "part", "w": 0, "of": kind, "values": list(values)}


JOURNAL = [
    {"t": "hello"},
    {"t": "machine", "root": "/root/project", "gpus": [["A", 24564, 8.9]]},
    {"t": "progress", "text": "t"},
    {"t": "log", "step": "install", "text": "t"},
    {"t": "phase", "name": "installing"},
    part("files", "a.py"),
    {"t": "ready", "workers": 1, "header": ["h"], "skipped_files": 0, "status": None},
    part("rows", ["a.py::t", 1, EXTRA]),
    part("reports", {"when": "collect", "outcome": "skipped", "nodeid": "a"}),
    COLLECTED,
    part("rows", [0, 1], ["a.py::u", 2]),
    {**COLLECTED, "digest": "1" * 16},
    {"t": "pass", "w": 0, "i": 0, "ms": [0, 1, 0]},
    part("reports", FAILURE, SKIP),
    part("warnings", WARNING),
    {"t": "result", "w": 0, "i": 0, "mb": 5, "numbers": [["n", 0.5]], "crowded": True},
    {"t": "released", "w": 0, "tests": [[0, 2]]},
    {"t": "part", "w": 0, "of": "properties", "values": [["a", "b"]]},
    {"t": "part", "w": 0, "of": "warnings", "values": [WARNING]},
    {"t": "summary", "w": 0, "text": "s"},
    {"t": "coverage", "path": "a.py", "points": [[1, 2]]},
    {"t": "artifact", "path": "a/b", "offset": 0, "data": "AAAA"},
    part("chunks", base64.b64encode(zlib.compress(b'{".": 2}\n[]')).decode()),
    {"t": "written", "w": 0, "n": 0, "idle": False, "crashed": False},
    {"t": "file_part", "path": "a/b", "offset": 0, "data": "AAAA"},
    {"t": "changes", "files": [["a/b", "sent", ""], ["c", "written", "0" * 64]]},
    {"t": "debugger", "n": 0, "state": "asks", "text": "(Pdb) "},
    {"t": "bad_exit", "file": "a.py", "text": "t", "code": 1},
    {"t": "ended", "w": 0, "status": STATUS, "left_out": [[0, 1]]},
    {"t": "failed", "step": "install", "text": "t", "host": False},
    {"t": "kept", "obstacle": ""},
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
