"""The journal arrives whole and in order, or the machine is found out."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_remotegpu.errors import ProtocolError
from pytest_remotegpu.links.decoding import FrameDecoder, LineSplitter, StreamDecoder
from pytest_remotegpu.protocol.frames import LINES_PER_INTERVAL, Carousel, encode_frame
from pytest_remotegpu.protocol.journal import Journal, encode_line


def journal_of(folder, texts):
    journal = Journal(str(folder / "journal"))
    for text in texts:
        journal.append({"t": "note", "text": text})
    return journal


def texts_of(bodies):
    return [json.loads(body)["text"] for body in bodies if body]


@given(st.lists(st.text(st.characters())), st.randoms(use_true_random=False))
def test_a_stream_in_any_pieces_with_any_repeats(tmp_path_factory, texts, rng):
    lines = list(journal_of(tmp_path_factory.mktemp("journal"), texts).lines())
    decoder, bodies = StreamDecoder(), []
    for last_connection in (False, False, True):
        data, splitter = b"".join(lines[rng.randint(0, decoder.count) :]), LineSplitter()
        data = data if last_connection else data[: rng.randint(0, len(data))]
        while data:
            size = rng.randint(1, 60)
            bodies += map(decoder.body_of, splitter.feed(data[:size]))
            data = data[size:]
    assert texts_of(bodies) == [json.loads(json.dumps(text)) for text in texts]


def test_a_gap_is_never_skipped():
    with pytest.raises(ProtocolError, match="record 2 after record 0"):
        StreamDecoder().body_of(encode_line(2, b"{}"))


@given(st.data())
def test_any_changed_byte_is_noticed(data):
    line = bytearray(encode_line(1, b'{"t":"pass","w":0,"p":7}'))
    line[data.draw(st.integers(0, len(line) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(ProtocolError):
        StreamDecoder().body_of(bytes(line))


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([3, 400]))
def test_frames_through_a_late_torn_and_short_tail(tmp_path_factory, seed, count):
    rng = random.Random(seed)
    texts = [rng.randbytes(2000).hex() for _ in range(count)]
    journal = journal_of(tmp_path_factory.mktemp("journal"), texts)
    carousel, decoder, log, received = Carousel(journal, 0), FrameDecoder(), [], []
    for interval in range(300):
        if interval == 4 and seed % 2:
            carousel = Carousel(journal, 1)  # The container has restarted.
        lines = carousel.new_lines() + carousel.end_interval()
        assert len(lines) <= LINES_PER_INTERVAL
        assert max(map(len, lines)) <= 400
        log += lines
        if rng.random() < 0.4:
            stale = rng.randint(max(0, len(log) - 3000), len(log))
            snapshot = "\nnoise ".join(log[max(0, stale - 2000) : stale])
            received += decoder.feed(snapshot[: -rng.randint(1, 300)])
        if len(received) >= count and interval > 10:
            break
    assert texts_of(received) == texts


def test_the_lease_waits_for_two_whole_turns(tmp_path):
    rng = random.Random(0)
    carousel = Carousel(journal_of(tmp_path, [rng.randbytes(500_000).hex()]), 0)
    shown = []
    while carousel.turns < 2:
        shown += carousel.new_lines() + carousel.end_interval()
    assert min(map(shown.count, carousel.frames[::50])) >= 3


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), st.binary(min_size=1))), st.text())
def test_forged_frames_yield_lines_or_misbehaviour(frames, noise):
    snapshot = noise.join(encode_frame(*frame) + "\n" for frame in frames)
    try:
        assert all(line.endswith(b"\n") for line in FrameDecoder().feed(snapshot))
    except ProtocolError:
        assert frames


def test_a_torn_last_line_is_dropped_on_restart(tmp_path):
    journal_of(tmp_path, ["one"])
    with (tmp_path / "journal").open("ab") as file:
        file.write(b'2 00000000 {"t":"no')
    decoder = StreamDecoder()
    assert texts_of(map(decoder.body_of, journal_of(tmp_path, ["two"]).lines())) == ["one", "two"]
