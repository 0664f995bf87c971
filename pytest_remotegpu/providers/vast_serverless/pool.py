"""The workers of this tool's endpoints, as the account and the router list them."""

from __future__ import annotations

import contextlib
import functools
import ssl

from ..api import Row
from .api import ServerlessApi
from .endpoints import WORKER_PORT, Endpoint
from .worker import Worker, trusting


def _url(row: Row) -> str | None:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        if str(row["actual_status"]).strip() not in ("exited", "stopped"):
            port = int(row["ports"][f"{WORKER_PORT}/tcp"][0]["HostPort"])
            return f"https://{str(row['public_ipaddr']).strip()}:{port}"
    return None


class Pool:
    def __init__(self, api: ServerlessApi) -> None:
        self._api = api

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        return trusting(self._api.root_certificate())

    def worker(self, endpoint: Endpoint, url: str) -> Worker:
        return Worker(url, endpoint.token, self._context)

    def running(self, endpoint: Endpoint) -> dict[str, Row]:
        """By address, the instances that can hold a session, by Vast's records only."""
        rows = {url: row for row in self._api.instances() if (url := _url(row))}
        # The router may answer with an error for an endpoint that has had no worker yet.
        ids = {each["id"] for each in self._api.workers(endpoint.id)} if rows else set()
        return {url: row for url, row in rows.items() if row.get("id") in ids}
