"""Renting: which machines exist, what they may cost, and when each one ends.

A scheduler opens a *slot* for each machine that it wants, and closes it when it has no more work
for it. `Fleet` keeps a working machine in every open slot: it rents from the offer pool, renews
leases, hedges slow boots and replaces machines that fail. What the scheduler must know of that
reaches it as `FleetEvents`.

`Inventory` works below that. It compares the provider's listings with our own attempts, and
follows every machine, wanted or not, until it is known to be gone. `machine.py` has the states that
a machine goes through, and is the place to start reading.

Money is reserved before it can be spent. Every machine has a paid-until time, which its watchdog
enforces, and `budget.py` counts the cost up to that time as spent already.

Nothing here does I/O or reads a clock. Events and the time come in as arguments, and actions
(`core/model.py`) go out through a list, which the engine empties.
"""
