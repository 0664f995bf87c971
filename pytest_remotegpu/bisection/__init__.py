"""Finds the commit that broke a test, for `remotegpu bisect` and for the action.

search.py     confirms both ends, narrows the range for each failing test, and says what it found
history.py    the commits between the ends, and which to test next
checkout.py   a second checkout, so that the user's stays as it is
steps.py      tests one commit in a run of its own; all share a machine, a budget and a timeout
"""
