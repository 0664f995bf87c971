import pytest
from softops.reference import blocks


@pytest.mark.parametrize("size", [1, 3, 10, 64])
def test_blocks_cover_each_element_once(size):
    elements = list(range(10))
    assert [each for part in blocks(10, size) for each in elements[part]] == elements


def test_an_empty_block_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        blocks(10, 0)
