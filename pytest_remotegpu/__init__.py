"""Run a pytest suite on rented GPUs, and leave nothing billing."""
