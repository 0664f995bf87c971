"""Turns what the user asked for into a run, and refuses what cannot work before money is spent.

A `Request` holds pytest's side as plain data, so nothing here needs pytest. `Job` settles the rest:
the folders (`layout.py`), the link and what it sends (`source.py`), and a `Profile` with the
install (`project/`), the offers and the plan; with `matrix-profiles`, one for each profile.
`spec.py` makes from it the `RunSpec` for the engine, and each machine's `JobSpec`.
"""
