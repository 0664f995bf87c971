"""Who runs which test. Pure Python 3.9: no I/O, no clock, and nothing of providers or money.

`suite` keeps one entry for each test that any process has collected, and decides its one final
result. `units` cuts the tests into lists that a worker takes whole, and `queue` holds those that
wait. `worksteal` is the scheduler: it hears what the workers report, and sends them commands.

On a live link the controller runs the scheduler over all machines. On the one-way `logs` link no
command can reach a machine, so each machine runs this same code over its own workers, on the part
of the suite that `shard` gives it.

Three rules shape all of it:

- A process runs its tests in pytest's order. To go back, a worker takes a new process.
- A file stays in one process unless it takes long, and tied tests always do.
- A test is done only when it has a result. Whatever is left at the end is reported as an error.
"""
