"""The `cache` setting on a machine. docs/cache.md says what it promises.

`caches.Caches` follows the machine's set-up. `areas` names the folders to carry and makes their
keys, and a `folder.CachedFolder` moves one of them, as `packs`, over the `channel`. `ccache` puts
`launcher` in front of the compilers, and `clock` measures how long they run.

Nothing here may fail a run: without a cache, a machine compiles.
"""
