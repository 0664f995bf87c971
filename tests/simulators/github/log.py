"""Reads a step's output as the runner does."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_COMMAND = re.compile(r"\s*::(\S+?)(?: (.*?))?::(.*)")
_OLD_COMMAND = re.compile(r".*?##\[(\S+?)(?: (.*?))?\](.*)")
_ESCAPES = {"%0D": "\r", "%0A": "\n", "%3A": ":", "%2C": ",", "%25": "%"}


class Command(NamedTuple):
    name: str
    properties: dict
    message: str


@dataclass
class Log:
    commands: list = field(default_factory=list)
    groups: dict = field(default_factory=dict)

    @property
    def annotations(self):
        return [each for each in self.commands if each.name in ("error", "warning", "notice")]


def _unescape(text, pattern):
    return re.sub(pattern, lambda found: _ESCAPES[found[0]], text)


def read_log(output):
    log, stopped_by, group = Log(), None, []
    for line in re.split("\r\n|\r|\n", output):
        found = _COMMAND.match(line) or _OLD_COMMAND.match(line)
        if found and found[1] == stopped_by:
            stopped_by = None
        elif not found or stopped_by:
            group.append(line)
        elif found[1] == "stop-commands":
            stopped_by = found[3]
        else:
            pairs = (pair.partition("=") for pair in (found[2] or "").split(",") if pair)
            properties = {name: _unescape(value, "|".join(_ESCAPES)) for name, _, value in pairs}
            log.commands.append(Command(found[1], properties, _unescape(found[3], "%0D|%0A|%25")))
            if found[1] == "group":
                group = log.groups[log.commands[-1].message] = []
            elif found[1] == "endgroup":
                group = []
    return log
