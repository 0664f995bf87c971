"""Shifts the wall clock that a container's Python reads. The monotonic clock stays right."""

import time


# Not a closure: like the built-in that it replaces, it must not bind as a method.
class Shifted:
    def __init__(self, clock, offset):
        self.clock, self.offset = clock, offset

    def __call__(self):
        return self.clock() + self.offset


def shift(seconds):
    # Python can run a venv's .pth files twice.
    if not isinstance(time.time, Shifted):
        time.time = Shifted(time.time, seconds)
        time.time_ns = Shifted(time.time_ns, int(seconds * 1e9))
