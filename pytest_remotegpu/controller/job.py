"""Everything about a run that can be settled, or refused, before a machine is rented."""

from __future__ import annotations

import itertools
import json
import os
import random
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from ..core import validation
from ..core.labels import LONGEST_TEXT
from ..core.model import Limits
from ..core.planning import Plan, make_plan, pin_files
from ..core.scheduler import Policy
from ..core.text import some
from ..errors import UsageProblem
from ..links.bundle import logs_bundle
from ..project.commit import Commit, find_commit
from ..project.gaps import gaps_in_clone, gaps_in_upload
from ..project.git import git
from ..project.metadata import nearest_project
from ..project.recipe import make_recipe
from ..project.worktree import WorkTree, find_work_tree
from ..providers.base import KEY_VARIABLES, Provider
from ..report.artifacts import ARTIFACTS_FOLDER
from ..settings import Settings
from .arguments import Arguments, relative, relocate, started_as_module
from .files import list_test_files, refuse_missing_paths
from .history import History

# They change what pytest itself does or prints.
_PYTEST_VARIABLES = ("CI", "BUILD_NUMBER", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
_CACHES = {"__pycache__", ".pytest_cache", ".hypothesis", ARTIFACTS_FOLDER}


def named_variables(
    entries: tuple[str, ...], setting: str, keys: tuple[str, ...]
) -> dict[str, str]:
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not equals and name not in os.environ:
            raise UsageProblem(f"`{setting}` names {name}, which is not set here. Set it.")
        variables[name] = value if equals else os.environ[name]
        if name in KEY_VARIABLES or any(key in variables[name] for key in keys):
            raise UsageProblem(f"{name} is an account key, which no machine gets. Take it out.")
    return variables


@dataclass
class Job:
    config: pytest.Config
    settings: Settings
    provider: Provider
    arguments: Arguments
    history: History
    secrets: dict[str, str]
    colour: bool
    notices: list[str] = field(default_factory=list)
    # What the machines get: one of the two, both where the link may fall back, or neither.
    tree: WorkTree | None = None
    commit: Commit | None = None

    def __post_init__(self) -> None:
        config, settings, provider = self.config, self.settings, self.provider
        self.here = config.invocation_params.dir.resolve()
        self.rootdir = config.rootpath.resolve()
        self.root = self._find_root()
        if not settings.label.isprintable() or len(settings.label) > LONGEST_TEXT:
            raise UsageProblem(f"`label` must be one line of at most {LONGEST_TEXT} characters.")
        for pattern in settings.artifacts:
            if os.path.isabs(pattern) or ".." in pattern.split("/"):
                raise UsageProblem(f"`artifacts` must lie inside the current folder: {pattern}")
        if not settings.ref and not settings.repo:
            refuse_missing_paths(config, self.arguments)
        self.variables = named_variables(settings.env, "env", provider.secrets)
        self.args = self._arguments_for_machines()
        self._choose_source()

        self.project = nearest_project(self._project_search_start(), self.root)
        self.recipe = make_recipe(self.project, self.root, settings, provider)
        self.notices += self.recipe.notices
        provider.prepare(self.recipe.workload)
        self.plan = self._make_plan()
        option = config.option
        self.measures_coverage = bool(getattr(option, "cov_source", None) and not option.no_cov)
        self.policy = Policy(
            isolate=settings.isolate,
            maxfail=option.maxfail or 0,
            collect_only=option.collectonly,
            despite_collection_errors=option.continue_on_collection_errors,
            failed_first=getattr(option, "failedfirst", False),
            artifacts=bool(settings.artifacts),
            coverage=self.measures_coverage,
        )
        self._shared = self._describe()
        if any(key in json.dumps([self._shared, settings.label]) for key in provider.secrets):
            raise UsageProblem("An argument or setting holds the account key. No machine gets it.")
        if self.commit:
            self._check_size()

    @property
    def live(self) -> bool:
        return self.tree is not None or self.commit is None

    def limits(self, budget: float) -> Limits:
        settings = self.settings
        # A local agent ends when its pipe closes, and may be suspended with us.
        lease = settings.timeout if self.provider.in_place else settings.lease
        return Limits(
            budget,
            settings.timeout,
            settings.boot_timeout,
            lease,
            settings.poll,
            settings.retries,
            self.provider.typical_boot,
        )

    def _find_root(self) -> Path:
        if self.settings.root:
            root = Path(self.settings.root).expanduser().resolve()
        else:
            top = git(self.rootdir, "rev-parse", "--show-toplevel")
            ignored = top and git(self.rootdir, "check-ignore", "-q", ".") is not None
            root = Path(top).resolve() if top and not ignored else self.rootdir
            if root.is_relative_to(self.here) and self.provider.in_place:
                return root
        if not root.is_dir():
            raise UsageProblem(f"`root` is not a folder: {root}")
        if not self.provider.in_place:
            for what, path in (
                ("pytest's rootdir", self.rootdir),
                ("the current folder", self.here),
            ):
                if not path.is_relative_to(root):
                    raise UsageProblem(
                        f"The machines get only {root}, and {what}, {path}, is outside it. "
                        "Run pytest from inside the project, or change `root`."
                    )
        return root

    def _project_search_start(self) -> Path:
        """In a monorepo with one config at its top, the tests' paths tell the package."""
        paths = [
            (self.here / arg.partition("::")[0]).resolve() for arg in self.arguments.positional
        ]
        inside = [path for path in paths if os.path.exists(path) and path.is_relative_to(self.root)]
        start = Path(os.path.commonpath(inside)) if inside else self.here
        # A project below the tests is one of their fixtures.
        names = start.relative_to(self.rootdir).parts if start.is_relative_to(self.rootdir) else ()
        above_tests = itertools.takewhile(lambda name: not name.startswith("test"), names)
        return self.rootdir.joinpath(*above_tests)

    def _arguments_for_machines(self) -> list[str]:
        config, args = self.config, self.arguments.forwarded
        pins = [f"--rootdir={relative(self.rootdir, self.here)}"]
        if config.inipath and config.inipath.is_file():
            pins += [
                "-c",
                relative(config.inipath.parent.resolve() / config.inipath.name, self.here),
            ]
        if not self.provider.in_place:
            args = relocate(args, self.arguments.positional, self.root, self.here)
        return [*pins, *args]

    def _is_output(self, path: Path) -> bool:
        """Whether a file is what runs leave behind, rather than the user's work."""
        written = (getattr(self.config.option, "xmlpath", None), self.settings.report)
        return (
            not _CACHES.isdisjoint(path.parts[len(self.root.parts) :])
            or path.name == ".coverage"
            or any(name and path == self.here / name for name in written)
        )

    def _choose_source(self) -> None:
        settings, provider, link = self.settings, self.provider, self.settings.link
        names_commit = settings.ref or settings.repo
        if link == "auto" and names_commit:
            link = "logs"
        if link not in ("auto", *provider.links) or (link == "ssh" and names_commit):
            needs = "`repo` and `ref` need link=logs" if names_commit else f"it has no link={link}"
            raise UsageProblem(f"This run on provider {provider.name} cannot work: {needs}.")
        if provider.in_place:
            return
        if provider.rents and link != "logs" and not all(map(shutil.which, ("ssh", "ssh-keygen"))):
            lacking = "The live link needs ssh and ssh-keygen, which are not installed."
            if link == "ssh" or "logs" not in provider.links:
                raise UsageProblem(f"{lacking} Install the OpenSSH client.")
            try:
                self.commit = self._find_commit()
            except UsageProblem as problem:
                raise UsageProblem(
                    f"{lacking} The logs link will not do either. {problem}"
                ) from None
            self.notices.append(f"{lacking} Using the logs link.")
        elif link == "logs":
            self.commit = self._find_commit()
        else:
            self.tree = find_work_tree(settings, self.root, self._is_output)
            if left_out := self.tree.credentials_left_out:
                self.notices.append(
                    f"Not uploaded, as they look like credentials: {some(left_out)}. "
                    "To send one, name it in `include`."
                )
            if links := self.tree.links_to_outside:
                self.notices.append(f"These links lead out of `root`, to nothing: {some(links)}.")
            self.notices += gaps_in_upload(self.root, self.tree.lfs_pointers)
        if self.commit:
            self.notices += gaps_in_clone(self.root)

    def _find_commit(self) -> Commit:
        if self.secrets:
            raise UsageProblem(
                "A `secret` cannot travel on the logs link, where anyone with the account's "
                "instance list could read it. Use link=ssh."
            )
        if self.settings.include and not self.settings.ref:
            raise UsageProblem("The logs link cannot send the files in `include`. Use link=ssh.")
        top = git(self.rootdir, "rev-parse", "--show-toplevel")
        if top and self.root != Path(top).resolve():
            raise UsageProblem("The logs link clones the whole repository. Leave out `root`.")
        return find_commit(self.settings, self.root, self._is_output)

    def prepare_fallback(self) -> bool:
        """Whether the logs link could stand in for SSH, with nothing left out."""
        if self.settings.link != "auto" or "logs" not in self.provider.links:
            return False
        try:
            self.commit = self._find_commit()
            self._check_size()
        except UsageProblem:
            self.commit = None
        return self.commit is not None

    def _last_failed(self) -> list[str]:
        cache = getattr(self.config, "cache", None)
        return sorted(cache.get("cache/lastfailed", {})) if cache else []

    def _name_ignored_tests(self, files: Iterable[str]) -> None:
        """Plain pytest would run these, and git has been told to leave them here."""
        if self.provider.in_place or self.settings.ref:
            return
        paths = {name: relative(self.rootdir / name, self.root) for name in files}
        tracked = (
            self.tree.files
            if self.tree
            else (git(self.root, "ls-files", "-z", "--recurse-submodules") or "").split("\0")
        )
        sent = set(tracked)
        if staying := [name for name, path in paths.items() if path not in sent and "test" in name]:
            self.notices.append(
                f"These test files are ignored or excluded, and will not run: {some(staying)}."
            )

    def _make_plan(self) -> Plan:
        files = list_test_files(self.config, self.arguments)
        self._name_ignored_tests(files)
        if getattr(self.config.option, "lf", False):
            failed = {nodeid.partition("::")[0] for nodeid in self._last_failed()}
            files = {name: file for name, file in files.items() if name in failed} or files
        provider = self.provider
        shards = 1 if self.config.option.collectonly else self.settings.shards
        return make_plan(
            files,
            self.history.durations,
            shards or provider.usual_machines,
            provider.typical_boot,
            provider.most_machines,
        )

    def _describe(self) -> dict[str, Any]:
        """The part of the agent's job that is the same for every machine."""
        config, settings, provider = self.config, self.settings, self.provider
        option = config.option
        seed = random.SystemRandom().randrange(1, 1 << 32)
        # One hash seed for all, or a set of parameters would come out in many orders.
        own_seed = os.environ.get("PYTHONHASHSEED", "")
        variables = {name: os.environ[name] for name in _PYTEST_VARIABLES if name in os.environ}
        variables["PYTHONHASHSEED"] = own_seed if own_seed.isdecimal() else str(seed)
        variables["COLUMNS"] = str(shutil.get_terminal_size().columns)
        streams = (
            getattr(option, "capture", "no") in ("no", "tee-sys")
            or getattr(option, "setupshow", False)
            or getattr(option, "log_cli_level", None) is not None
            or (config.pluginmanager.has_plugin("logging") and config.getini("log_cli"))
        )
        if streams:
            variables["PYTHONUNBUFFERED"] = "1"
        junit = bool(getattr(option, "xmlpath", None))
        reporters = ("htmlpath", "report_log", "json_report")
        needs = {"pytest": 8, **({"pytest-cov": 5} if self.measures_coverage else {})}
        recipe = self.recipe
        # A container's system Python is ours to change, whatever its distribution says.
        pip = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore"}
        job = {
            "args": self.args,
            "cwd": relative(self.here, self.root),
            "rootdir": relative(self.rootdir, self.root),
            "cwd_on_path": started_as_module(),
            "env": {**variables, **self.variables, **self.secrets},
            "seed": seed,
            "project": relative(self.project.folder, self.root),
            "python": recipe.interpreter.command,
            "pythons": recipe.interpreter.versions,
            "install": recipe.install,
            "install_env": {**recipe.variables, **(pip if provider.rents else {})},
            "keep_torch": recipe.keep_torch,
            "build": settings.build,
            "needs": {} if provider.in_place else needs,
            "own_environment": not provider.rents and not provider.in_place,
            "worker_per_gpu": provider.worker_per_gpu,
            "check": "" if settings.check is None and provider.in_place else settings.check,
            "isolate": settings.isolate,
            "artifacts": settings.artifacts,
            "maxfail": self.policy.maxfail,
            "collect_only": option.collectonly,
            "tree": option.collectonly,
            "cache": hasattr(config, "cache"),
            "junit": junit,
            "coverage": self.measures_coverage,
            "colour": self.colour,
            "stream": bool(streams),
            "passed_output": bool(
                set(getattr(option, "reportchars", "")) & set("PXaA")
                or (junit and config.getini("junit_logging") != "no")
                or any(getattr(option, name, None) for name in reporters)
            ),
        }
        if getattr(option, "lf", False) or self.policy.failed_first:
            job["lastfailed"] = self._last_failed()
            job["lf"] = option.lf and bool(job["lastfailed"])
            if not job["lastfailed"] and option.last_failed_no_failures == "none":
                job["lf"] = True
        return job

    def start_message(self, shard: int, live: bool) -> dict[str, Any]:
        source: dict[str, str] = {"name": self.root.name or "project"}
        if self.provider.in_place:
            source["path"] = str(self.root)
        elif not live:
            assert self.commit
            source.update(repo=self.commit.repo, commit=self.commit.sha)
        job = {
            **self._shared,
            "source": source,
            "env": {**self._shared["env"], "REMOTE_GPU_SHARD": str(shard)},
            "output_limit": validation.LIVE_OUTPUT_BYTES if live else validation.LOGS_OUTPUT_BYTES,
            "artifact_limit": artifact_limit(live),
        }
        return {"do": "start", "job": job}

    def recorded_orders(self, share: dict[str, Any]) -> tuple[str, dict[str, str]]:
        """The loader and variables for a machine on the logs link."""
        provider = self.provider
        pace = {"interval": provider.log_interval(share["shards"]), "lease": self.settings.lease}
        start = {**self.start_message(share["shard"], live=False), "share": {**share, **pace}}
        rooms = (provider.variables_room, provider.loader_room)
        try:
            return logs_bundle(start, *rooms)
        except UsageProblem:
            # Without the list of what is done, tests run again, and the second result is dropped.
            start["share"].update(files_done=[], tests_done={})
            return logs_bundle(start, *rooms)

    def _check_size(self) -> None:
        shards = self.plan.most_shards
        pins = sorted(pin_files(self.plan.weights, shards).items())
        self.recorded_orders(
            {"shard": 0, "shards": shards, "pins": pins, "rest": os.urandom(150).hex()}
        )


def artifact_limit(live: bool) -> int:
    return validation.LIVE_ARTIFACT_BYTES if live else validation.LOGS_ARTIFACT_BYTES
