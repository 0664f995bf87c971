"""Shows a run to the user: as a pytest session, or as the output of a command.

`session.py` is the pytest plugin, which `early_config.py` registers. It stands in for collection
and for the test loop. `command.py` is `remotegpu exec`. What both have in common is in `run/` and
`console/`: they make the job, start the engine, show its notices and its machines, and end with the
exit code, the run report and the last line.

The rest serves the session. `config/` reads pytest's options, `reporting/` passes each result
through pytest's own hooks so that its reporters show an ordinary run, and `outputs/` completes
their files. `editors/` is for the plugins that run on this side only, and `detached/` for a run
that outlives its terminal.
"""
