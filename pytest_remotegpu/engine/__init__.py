"""Performs a run: calls the provider, reads the links, and destroys the machines."""
