"""GitHub as a composite action meets it: the runner, its log, the cache and the comments API."""
