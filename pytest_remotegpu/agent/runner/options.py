"""A pytest plugin that switches off, in a test process, what is the controller's job.

The project's `addopts` reaches this side too, so the options are overridden after parsing.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Generator, Mapping
from typing import Any

import pytest

from ...protocol.spec import Job

_ADDOPTS = "PYTEST_ADDOPTS"
_FLAGS = ("--remote-gpu", "--remote-gpu-debug", "--remote-gpu-dry-run", "--remote-gpu-detach")
_NO_XDIST = {"dist": "no", "distload": False, "tx": []}
_CONTROLLERS = {
    "newfirst": False,
    "cacheclear": False,
    "durations": None,
    "max_warnings": 1 << 62,
    "pastebin": None,
    "color": "no",
}


def _override(namespace: object, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if hasattr(namespace, name):
            setattr(namespace, name, value)


class Overrides:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.no_xdist = {**_NO_XDIST, "numprocesses": job["numprocesses"]}

    def add_location(self) -> None:
        """Through the variable, so that hooks see the user's arguments as they were typed."""
        job, self.addopts = self.job, os.environ.get(_ADDOPTS)
        cache = ["-o", f"cache_dir={job['home']}/cache"] * job["cache"]
        os.environ[_ADDOPTS] = f"{shlex.join(cache + job['location_args'])} {self.addopts or ''}"

    def pytest_addoption(
        self, parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager
    ) -> None:
        if self.job["stand_ins"]:
            theirs = self.job["stand_ins"]
            for name in theirs["plugins"]:
                pluginmanager.register(object(), name)
            for name, has_value in theirs["options"].items():
                parser.addoption(name, action="store" if has_value else "count", dest=name)
            for name in theirs["keys"]:
                parser.addini(name, "")
        # However the controller's plugin is asked for, and whether or not it is installed here.
        for name in ("remotegpu", "pytest_remotegpu.plugin"):
            pluginmanager.register(object(), name)
        # The controller annotates for GitHub, in place of pytest-github-actions-annotate-failures.
        for name in ("annotate_errors", "annotate_warnings"):
            pluginmanager.set_blocked(name)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, args: list[str]
    ) -> Generator[None, Any, Any]:
        os.environ[_ADDOPTS] = self.addopts or ""
        if self.addopts is None:
            del os.environ[_ADDOPTS]
        early: Any = early_config.known_args_namespace
        remaining = iter(args[:])
        args.clear()
        for arg in remaining:
            if not arg.startswith("--remote-gpu"):
                args.append(arg)
            elif "=" not in arg and arg not in _FLAGS:
                value = next(remaining, "")
                if value in early.file_or_dir:
                    early.file_or_dir.remove(value)
        _override(early, {**self.no_xdist, "cov_report": {"": None}, "cov_fail_under": 0})
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        option = config.option
        _override(option, {**self.no_xdist, **_CONTROLLERS, **self.job["reporters"]})
        # It is never written, but makes `record_testsuite_property` work.
        option.xmlpath = os.path.join(self.job["home"], "junit.xml") if self.job["junit"] else None
        if self.job["isolate"] == "file":
            # One file's process cannot tell whether any other file has a last failure.
            _override(option, {"lf": False, "failedfirst": False})
        if getattr(option, "randomly_seed", None) == "default":
            option.randomly_seed = self.job["seed"]
        return (yield)
