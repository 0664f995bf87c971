"""The files that pytest and its plugins write: JUnit, coverage, and those of other reporters."""
