"""Shows and stores a run: replay to pytest, the terminal, JUnit, coverage and the run report."""
