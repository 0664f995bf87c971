"""The NGC private registry, to which a task must upload for NVIDIA to store its results.

Each task uploads to a model named after it, with a key that its container can read.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Callable

from ...errors import ProviderError, UsageError
from ..api import Row
from ..http import Http, Limiter, key_from
from . import RESULTS_KEY_VARIABLE
from .api import NGC_NAME, ngc_url


class Registry:
    def __init__(self, account: str | None, debug: Callable[[str], None]) -> None:
        self.key = key_from(RESULTS_KEY_VARIABLE)
        # The `ngc` command reads the same variables.
        self.organisation = account or os.environ.get("NGC_CLI_ORG", "").strip()
        team = os.environ.get("NGC_CLI_TEAM", "").strip()
        self._team = "" if team == "no-team" else team
        self._http = Http(ngc_url() + "/v2/org", self.key, debug)
        self._limiter = Limiter(0.05, 100)

    def check_names(self) -> None:
        for variable, name in (("NGC_CLI_ORG", self.organisation), ("NGC_CLI_TEAM", self._team)):
            if name and not re.fullmatch(NGC_NAME, name):
                raise UsageError(f"{variable} is not an NGC name: {name!r:.80}")

    def upload_fields(self, task_name: str) -> Row:
        """The fields of a create request. Under the strategy NONE, no result would be stored."""
        location = filter(None, (self.organisation, self._team, task_name))
        return {
            "resultHandlingStrategy": "UPLOAD",
            "resultsLocation": "/".join(location),
            "secrets": [{"name": "NGC_API_KEY", "value": self.key}],
        }

    def delete_model(self, task: Row) -> None:
        """Tries once, since a model that stays costs no GPU time and holds no results."""
        pattern = f"({NGC_NAME})(?:/({NGC_NAME}))?/(remotegpu-{NGC_NAME})"
        found = re.fullmatch(pattern, str(task.get("resultsLocation")))
        if self.key and found and found[3] == task.get("name"):
            team = f"/team/{found[2]}" if found[2] else ""
            path = f"/{found[1]}{team}/models/{found[3]}"
            with contextlib.suppress(ProviderError):
                self._http.call("DELETE", path, self._limiter, once=threading.Event(), timeout=3)
