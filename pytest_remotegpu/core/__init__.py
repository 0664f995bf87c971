"""Makes the decisions of a run. It does no I/O, reads no clock and does not import pytest.

`Run.handle` in `run.py` is the entry point. The engine calls it with an event, such as a provider's
answer or a machine's records, and the time. It then takes two lists from the run: actions to
perform (`model.py`), such as creating a machine, and outputs to show (`outputs.py`). The same
events always give the same actions, so tests can simulate whole runs, with faults, in virtual time.

A run has one `Fleet` (`fleet/`), which rents and destroys machines within the budget, and one
`MatrixEntry` (`matrix.py`) for each pass over the suite. An entry's `shards/` decide how many
machines it gets, and its `tally.py` gathers the results. Which worker runs which test is decided in
the separate package `scheduling`, because on the logs link that code runs on the machine.

Machines are untrusted. `decode.py` and `fields.py` check every line that one sends, and turn it
into the dataclasses of `records.py`. The rest of the core sees only those.

`verdict.py` turns the run's outcome into its exit code. `sessions.py` supplies one input to that:
the exit statuses of the pytest sessions on the machines.
"""
