"""The decisions of a run: events and the time go in, actions come out. No I/O, clock or pytest."""
