"""GitHub as a composite action meets it: the runner, its log, the cache, the API and git."""
