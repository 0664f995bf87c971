"""A run that goes on without its terminal.

`submit.py` starts the same pytest again as a background process, and returns once that has a
machine. That process is an ordinary run, which `background.py` makes write a journal of its
engine's events (`journal.py`). `attached.py` is a pytest session that reads the journal in place of
an engine, so it needs neither the project nor a key, and nothing that it does reaches the run.
"""
