"""The shipped core against a whole provider and its machines, on a virtual clock.

A seed fixes the suite, the settings and every fault, so a failing seed replays exactly:

    python -m tests.simulators.virtual 0 100000
"""
