"""The account's token: from HF_TOKEN, or from the files of `hf auth login`."""

from __future__ import annotations

import configparser
import contextlib
import os
from pathlib import Path

from ...errors import UsageError
from ...settings import read_text
from ..http import checked_key, key_from
from . import TOKEN_VARIABLE

# A login through the browser gives a token that expires, and only Hugging Face's tools renew it.
RENEW = "Run `hf auth whoami` to renew it, or set HF_TOKEN to a permanent token"


def _token_file() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    home = Path(os.environ.get("HF_HOME") or cache)
    return Path(os.path.expanduser(os.environ.get("HF_TOKEN_PATH") or home / "token"))


class Token:
    def __init__(self) -> None:
        self.value = key_from(TOKEN_VARIABLE)
        self.file = None if self.value else _token_file()
        # Every value so far. A replaced one may still be valid.
        self.seen = [self.value]
        self._read()

    def _read(self) -> None:
        try:
            if self.file and self.file.is_file():
                self.value = checked_key(read_text(self.file), str(self.file))
                self.seen.append(self.value)
        except OSError as error:
            raise UsageError(f"The Hugging Face token cannot be read: {error}") from None

    def reload(self) -> str | None:
        """Another program may have renewed the token since it was read."""
        with contextlib.suppress(UsageError):
            self._read()
        return self.value

    def expires_at(self) -> float | None:
        if self.file:
            stored = configparser.ConfigParser(interpolation=None)
            with contextlib.suppress(configparser.Error, ValueError):
                stored.read(self.file.with_name("stored_tokens"), encoding="utf-8")
                for login in stored.values():
                    if login.get("hf_token") == self.value:
                        return login.getfloat("expires_at")
        return None
