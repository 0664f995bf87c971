"""The agent's own process: it talks to the controller, and supervises the test processes."""
