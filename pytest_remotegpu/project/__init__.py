"""Reads the user's project, without running any of it: what to send, and how to install it."""
