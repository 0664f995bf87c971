"""Finished runs as data: reading them, comparing them, and their tables. No pytest, no machine."""
