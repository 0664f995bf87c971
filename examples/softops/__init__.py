"""Softmax and attention, computed a block at a time."""
