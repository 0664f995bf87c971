"""Environment variables: those that are sent, and those that tests have here and would lack."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from ..errors import UsageError
from ..registry import withheld_variables
from .unsent import read_source

_NAME = re.compile(r"\b[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+\b|(?<=['\"`$])[A-Z][A-Z0-9]{2,}\b")
_QUOTED_NAME = re.compile(rb"""["']([A-Z][A-Z0-9_]{2,})["']""")
# These describe the computer or the session that they are set on.
_NOT_FOR_MACHINES = re.compile(
    r"HOME|USER(NAME)?|LOGNAME|SHELL|TERM|LANG|(OLD)?PWD|TMP(DIR)?|TEMP|DISPLAY|HOSTNAME|COLUMNS|CI"
    r"|(LD_LIBRARY_|PYTHON|C)?PATH|LD_PRELOAD|VIRTUAL_ENV|CUDA_(HOME|PATH|VISIBLE_DEVICES)|BUILD_NUMBER"
    r"|(LC|XDG|SSH|CONDA|GITHUB|RUNNER|PYTEST|REMOTE_GPU|SLURM)_.*|PYTHONHASHSEED|.*_NUM_THREADS"
    r"|(HTTPS?|NO|ALL)_PROXY|SSL_CERT_.*|.*_CA_BUNDLE"
)
_LOOKS_SECRET = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH")


def named_variables(
    entries: tuple[str, ...], setting: str, keys: tuple[str, ...]
) -> dict[str, str]:
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals and name not in os.environ:
            raise UsageError(f"`{setting}` names {name}, which is not set here. Set it.")
        variables[name] = value if equals else os.environ[name]
        if name in withheld_variables() or any(key in variables[name] for key in keys):
            raise UsageError(f"{name} is an account key, which no machine gets. Take it out.")
    return variables


class UnsentVariables:
    def __init__(
        self, sent: Collection[str], of_tox: Mapping[str, str], keys: Collection[str]
    ) -> None:
        """`keys` are the values of the account's keys, which must never be suggested."""
        withheld = withheld_variables()

        def may_go(name: str, value: str) -> bool:
            is_key = name in withheld or any(key in value for key in keys)
            return not (name in sent or is_key or _NOT_FOR_MACHINES.fullmatch(name))

        self._here = {name for name, value in os.environ.items() if may_go(name, value)}
        self._of_tox = {
            name: value
            for name, value in of_tox.items()
            if may_go(name, value) and name not in self._here
        }

    def named_in(self, text: str) -> list[str]:
        return [name for name in _NAME.findall(text) if name in self._here or name in self._of_tox]

    def notices(self, sources: Iterable[Path], uses_tox: bool) -> Iterator[str]:
        """With `uses_tox`, tox is how the project runs its tests, so all its variables count."""
        names = list(self._of_tox) if uses_tox else []
        for source in map(read_source, sources):
            if b"environ" in source or b"getenv" in source:
                names += self.named_in(
                    " ".join(f"'{n.decode()}'" for n in _QUOTED_NAME.findall(source))
                )
        return self.advice(names)

    def advice(self, names: Iterable[str]) -> Iterator[str]:
        names = list(dict.fromkeys(names))
        here = [name for name in names if name in self._here]
        secret = list(filter(_LOOKS_SECRET.search, here))
        of_tox = [f"{name}={self._of_tox[name]}" for name in names if name in self._of_tox]
        for origin, setting, entries in (
            ("Set here", "env", [name for name in here if name not in secret]),
            ("Set here", "secret", secret),
            ("Set by tox", "env", of_tox),
        ):
            if entries:
                listed = ", ".join(entry.partition("=")[0] for entry in entries)
                yield (
                    f"{origin} for the tests, and not on the machines: {listed}. "
                    f"Add {setting} = {json.dumps(entries)} to [tool.remotegpu]."
                )
