"""Finished runs as data. Nothing here knows pytest or a machine.

`model` defines the run report. `reading` loads one from a file that may come from anywhere, and
checks it; `junit` turns a JUnit file into the same form, so the rest need not tell them apart.

`comparison` lists what changed between two runs. It asks `failures` whether a failure is of a known
kind, and `speed` whether a test is slower than its host and the noise explain. `baseline` is the
earlier run as a live run uses it.

`summary` and `tables` turn a report into a verdict and tables of plain text. `terminal`, `page` and
the `github` package render those.
"""
