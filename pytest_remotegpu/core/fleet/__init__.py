"""Renting: which machines exist, what they may cost, and when each one ends."""
