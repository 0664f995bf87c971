"""Gets a machine ready to test. This code runs in the daemon."""
