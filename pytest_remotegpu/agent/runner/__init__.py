"""What runs in the project's Python: the fork server, and each test process's pytest plugin."""
