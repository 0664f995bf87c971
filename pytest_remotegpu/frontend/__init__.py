"""The pytest side of a run: it replays the machines' results through pytest's hooks."""
