"""How many machines a suite gets, and when each one is released."""
