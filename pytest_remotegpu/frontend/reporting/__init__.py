"""Passes the machines' results through pytest's hooks, and adds to its summary."""
