"""Shows a run to the user: as a pytest session, or as the output of a command.

`RemoteRun` is what both have in common. It makes the job, starts the engine, shows its notices and
its machines on the `Console`, and ends with the exit code, the run report and the last line.
`RunRecord` keeps what has come of each test. None of these needs pytest.

`session.py` is the pytest plugin. It stands in for collection and for the test loop, and `Replay`
passes each result through pytest's own hooks, so that its reporters show an ordinary run.
`command.py` is `remotegpu exec`.
"""
