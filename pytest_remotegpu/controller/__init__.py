"""The local side of a run: preparing it, performing the core's actions, and cleaning up."""
