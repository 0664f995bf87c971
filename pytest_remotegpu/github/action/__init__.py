"""The steps of action.yml. Each is a process of its own, and they share a plan on disk."""
