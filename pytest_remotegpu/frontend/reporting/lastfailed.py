"""Keeps pytest's `--lf` bookkeeping right, although the machines did the filtering."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import pytest

from ...core.outputs import SuiteCollected
from ...results.model import Entry, label, variant_of
from ...text import count
from .. import compat


class LastFailed:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._plugin: Any = config.pluginmanager.get_plugin("lfplugin")

    def collected(self, items: Sequence[Any], found: SuiteCollected) -> None:
        plugin, option = self._plugin, self._config.option
        if not plugin:
            return
        known = list(map(str, plugin.lastfailed))
        listings, skipped_files = found.listings.values(), found.skipped_files
        broken = {report.nodeid for listing in listings for report in listing.reports}
        for key in set(known) - broken - {item.nodeid for item in items}:
            if "[" in key:
                continue
            # A file, folder or class that failed to collect before hands that on to its tests.
            inside = [item for item in items if item.nodeid.startswith((f"{key}::", f"{key}/"))]
            if inside or key in found.listings:
                plugin.pytest_collectreport(pytest.CollectReport(key, "passed", None, inside))

        if None in found.listings:
            return  # The machine's own pytest has done the filtering, and says what it did.
        failed = sum(item.nodeid in plugin.lastfailed for item in items)
        if not known:
            none = option.last_failed_no_failures == "none"
            action = "deselecting all items" if none else "not deselecting items"
            status = f"no previously failed tests, {action}."
        elif not failed:
            status = f"{len(known)} known failures not in selected tests"
        else:
            status = f"rerun previous {count(failed, 'failure')}"
            status += " first" if option.failedfirst else ""
        if known and skipped_files:
            status += f" (skipped {count(skipped_files, 'file')})"
        compat.set_last_failed_status(plugin, status)

    def add(self, nodeids: Iterable[str]) -> None:
        """For errors that pytest's hooks have not seen."""
        if self._plugin:
            self._plugin.lastfailed.update(dict.fromkeys(nodeids, True))

    def merge_matrix(self, entries: Sequence[Entry]) -> None:
        """After a matrix, a test has failed if it has in any of its entries."""
        results = [entry for entry in entries if variant_of(entry)]
        if not (results and self._plugin):
            return
        failed = self._config.cache.get("cache/lastfailed", {})
        for entry in results:
            for key in (entry["nodeid"], label(entry)):
                failed.pop(key, None)
        failed.update((e["nodeid"], True) for e in results if e["outcome"] in ("failed", "error"))
        self._config.cache.set("cache/lastfailed", failed)
