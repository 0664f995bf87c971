"""Calls to one worker. Its answers are untrusted, so they are bounded and validated."""

from __future__ import annotations

import contextlib
import json
import re
import ssl
from typing import Any, NamedTuple

import requests
import requests.adapters

from ...errors import ProviderError
from ...text import one_line
from ..api import Row
from ..vast.search import number

_MOST_BYTES = 4 << 20
_MOST_SESSIONS = 8


class Held(NamedTuple):
    """A session as its worker lists it."""

    name: str
    label: str
    age_s: float


def trusting(root: str) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cadata=root)
    except (ssl.SSLError, TypeError) as error:
        raise ProviderError(f"Vast's root certificate cannot be read ({error})") from None
    # Vast's root certificate fails the strict checks. Chain and address are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class _Adapter(requests.adapters.HTTPAdapter):
    """Trusts only its own SSL context. By default, requests adds the public authorities."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *args: Any, **options: Any) -> None:
        super().init_poolmanager(*args, **options, ssl_context=self._context)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        return super().proxy_manager_for(proxy, **options, ssl_context=self._context)

    def build_connection_pool_key_attributes(self, *args: Any, **options: Any) -> Any:
        return super().build_connection_pool_key_attributes(*args, **options)[0], {}

    def cert_verify(self, *args: Any, **options: Any) -> None:
        pass


class Worker:
    def __init__(self, url: str, token: str, context: ssl.SSLContext) -> None:
        self.url = url.rstrip("/")
        if not re.fullmatch(r"https://[\w.:\[\]-]+", self.url):
            raise ProviderError(f"{one_line(url, 80)} is not the address of a worker with TLS")
        self._token = token
        self._http = requests.Session()
        self._http.mount("https://", _Adapter(context))
        # Any `auth` keeps the passwords in .netrc from being sent.
        self._http.auth = lambda request: request

    def post(self, path: str, body: Row) -> tuple[int, Row]:
        content = bytearray()
        try:
            with self._http.post(
                self.url + path, json=body, timeout=(5, 20), stream=True, allow_redirects=False
            ) as response:
                for chunk in response.iter_content(1 << 16):
                    content += chunk
                    if len(content) > _MOST_BYTES:
                        raise ProviderError(f"the worker at {self.url} sends too much")
        except requests.RequestException as error:
            why = type(error).__name__
            raise ProviderError(f"no answer from the worker at {self.url} ({why})") from None
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(reply := json.loads(content), dict):
                return response.status_code, reply
        return response.status_code, {}

    def in_session(self, path: str, grant: Row, session: str, **fields: object) -> tuple[int, Row]:
        # Without `session_id`, the autoscaler would be told that the session has finished.
        payload = {"token": self._token, "session": session, **fields}
        return self.post(path, {"auth_data": grant, "session_id": session, "payload": payload})

    def sessions(self) -> list[Held]:
        return self._manage("sessions")

    def end(self, session: str) -> bool:
        """Returns whether it is gone, with its processes and files."""
        return all(held.name != session for held in self._manage("end", session=session))

    def _manage(self, action: str, **fields: str) -> list[Held]:
        status, reply = self.post(f"/remotegpu/{action}", {"token": self._token, **fields})
        with contextlib.suppress(KeyError, TypeError):
            if status == 200 and len(rows := reply["sessions"]) <= _MOST_SESSIONS:
                return [
                    Held(str(row["id"]), str(row["label"])[:300], number(row, "age") or 0.0)
                    for row in rows
                ]
        raise self.failure(status, reply)

    def failure(self, status: int, reply: Row) -> ProviderError:
        words = one_line(f"HTTP {status} {reply.get('error', '')}", 200)
        return ProviderError(f"the worker at {self.url} answered {words}")
