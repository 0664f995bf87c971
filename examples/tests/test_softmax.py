import math

import pytest
from softops.reference import softmax


@pytest.mark.parametrize("block", [1, 2, 5])
def test_equals_the_definition(block):
    values = [0.5, -1.0, 3.0, 2.0, 0.0]
    total = sum(map(math.exp, values))
    assert softmax(values, block) == pytest.approx([math.exp(value) / total for value in values])


def test_large_values_do_not_overflow():
    assert softmax([1000.0, 1000.0]) == [0.5, 0.5]
