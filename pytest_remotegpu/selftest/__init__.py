"""`remotegpu selftest`: checks on a real machine what this tool assumes of its provider.

A *trial* is an ordinary run of the engine, on one link and one machine. Its suite is `probes.py`,
which `job.py` turns into a project. So the budget, the lease, the ledger and the teardown are
those of any run, and a trial that works shows that a run would.

A `Witness` stands between the engine and the provider, and notes what passes. It also holds back
the request to destroy a machine that has finished. The engine has closed the link by then and
renews no lease, so to the machine it looks as if the controller had died. In that time
`inspection.py` tries each way in, reads the log, and waits for the machine to end itself.

`evidence.py` judges a trial by the table in `checks.py`. `command.py` runs a trial for each link
within one budget, compares the bill, and writes the report. A machine that has ended itself does
not show that we can destroy one, so where there was no other, a last trial does only that.
"""
