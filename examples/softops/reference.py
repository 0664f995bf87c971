"""The online softmax in plain Python, as a reference for the tensor code."""

import math


def blocks(length, size):
    """The slices that cover `length` elements, `size` at a time."""
    if size < 1:
        raise ValueError("a block holds at least one element")
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def softmax(values, block=4):
    """One pass finds the maximum and the sum together, rescaling the sum as the maximum grows."""
    peak, total = -math.inf, 0.0
    for part in blocks(len(values), block):
        new_peak = max(peak, *values[part])
        total *= math.exp(peak - new_peak)
        total += sum(math.exp(value - new_peak) for value in values[part])
        peak = new_peak
    return [math.exp(value - peak) / total for value in values]
