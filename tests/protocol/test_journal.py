import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_remotegpu.protocol.ids import from_ranges, to_ranges
from pytest_remotegpu.protocol.journal import (
    MAX_RECORD_BYTES,
    SHORT_TEXT,
    Journal,
    decode_line,
    dump,
    encode_line,
)


def test_any_changed_byte_of_a_line_is_noticed():
    line = encode_line(12, dump({"t": "note", "text": "a\nb\udc80"}))
    assert decode_line(line)[0] == 12
    for index in range(len(line)):
        with pytest.raises(ValueError, match=r"checksum|int\(\)|unpack"):
            decode_line(line[:index] + bytes([line[index] ^ 1]) + line[index + 1 :])


def test_a_restart_drops_a_torn_line_and_goes_on_counting(tmp_path):
    path = tmp_path / "journal"
    path.write_bytes(encode_line(1, b"{}") + encode_line(2, b"{}")[:-3])
    journal = Journal(str(path))
    journal.append({"t": "hello"})
    assert [*map(decode_line, journal.lines())] == [(1, b"{}"), (2, b'{"t":"hello"}')]


def test_output_is_cut_to_a_record_and_to_the_allowance(tmp_path):
    journal = Journal(str(tmp_path / "journal"))
    journal.output_left = 1000
    texts = ["start" + "x" * 400_000 + "end"] * 30
    assert len(dump(journal.fit(texts))) < MAX_RECORD_BYTES
    (short,) = journal.fit(texts[:1])
    assert (short[:5], short[-3:]) == ("start", "end")
    assert len(short) < SHORT_TEXT + 50


@given(st.lists(st.integers(0, 20)))
def test_ranges_keep_the_order(indices):
    assert from_ranges(to_ranges(indices)) == indices
