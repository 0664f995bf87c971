"""Performs a run, and knows nothing of pytest.

`Engine` takes a `RunSpec` and runs one loop on a thread of its own. The loop gives the core
(`core/run.py`) each event and the time, and `Performer` carries out the actions that come back:
provider calls and links, each on a further thread that only posts to the loop's queue. Whoever
started the engine reads the events of `events.py` from it. The engine does not wait for a reader
that has stopped, so leases are renewed and machines destroyed while a terminal blocks.

`preflight.py` comes before a run, and `reap.py` cleans up after runs that died.
"""
