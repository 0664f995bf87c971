"""The user's terminal: our own lines, the fleet view, and a debugger's prompt."""
