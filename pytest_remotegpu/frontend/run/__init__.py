"""One run from its start to its exit code, its record and its cost, apart from pytest's hooks."""
