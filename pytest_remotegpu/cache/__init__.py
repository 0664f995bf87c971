"""The `cache` setting on this side. docs/cache.md says what it promises.

`store` keeps the packs that machines have made, and `service` answers a run's machines from it.
A pack is a stranger's bytes: nothing here looks inside one. `agent/cache/` is the other end.
"""
