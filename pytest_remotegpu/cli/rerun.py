"""`remotegpu rerun`: turns a run report back into a command line, shows it, and runs it."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import values
from ..errors import UsageError
from ..job.profile import PER_PROFILE
from ..job.saved import ran_here
from ..options import destination, takes_value
from ..project.changes import digest_of_changes
from ..project.git import git
from ..providers import Provider, load_provider
from ..registry import all_settings
from ..results.model import FAILING, Entry, Report, SavedJob, SavedProfile, model_key, profiles_of
from ..results.reading import read_results
from ..settings import Settings, as_config, load_settings
from ..text import MASK, abbreviate, count, dollars, make_safe
from .launcher import run_pytest
from .selection import moved_argument, only_failed

# These belong to one run or one computer, and not to the job. The saved values include
# those of the config file and the profile.
_NOT_REPEATED = (
    *("config", "profile", "report", "baseline", "root", "label", "keep"),
    *("debug", "dry-run", "detach", "local-plugins", "image-login", "cache"),
)
_PATHS = ("config", "report", "baseline", "root")


def _say(text: str) -> None:
    print(make_safe(text).replace("\x1b", "\\x1b"), flush=True)


def rerun(options: argparse.Namespace) -> int:
    report = read_results(options.saved)
    job = report.get("job") or {}
    if job.get("args") is None or not job.get("settings"):
        why = "its run was refused at the start" if "version" in report else "it is a JUnit file"
        raise UsageError(f"{options.saved} has no job to run again: {why}. Name a run report.")
    entries = [e for e in report["tests"] if e["outcome"] in FAILING or not options.failed]
    if options.failed and not entries:
        if report.get("exit_code"):
            raise UsageError("No test failed, yet the run did. Leave out --failed.")
        _say("No test failed in that run, so there is nothing to run again.")
        return 0
    is_own = ran_here(job)
    root, folder = _find_folder(job, is_own)
    args = [moved_argument(arg, job.get("root"), root) for arg in job["args"]]
    if any(arg.startswith("--remote-gpu") for arg in args):
        raise UsageError(f"{options.saved} has settings in `job.args`, where no run puts them.")
    if options.failed:
        args = only_failed(report, args, entries, root, folder, _say)
    given = _given(options)
    today = _load({name: given.get(name) for name in ("config", "profile")}, folder)
    if is_own and job["settings"].get("root"):
        given.setdefault("root", str(root))
    name = str(given.get("provider") or job["settings"].get("provider") or today.provider).lower()
    provider = load_provider(replace(today, provider=name))
    saved = _saved_settings(report, entries, today, provider, given)
    with tempfile.TemporaryDirectory(prefix="remotegpu-") as scratch:
        chosen = {**saved, **given}
        if profiles := _saved_profiles(report, entries, provider, given):
            # Options would outrank the profiles, so the saved settings go into a config with them.
            config = Path(scratch, "rerun.toml")
            table = {**today.of_config(), **saved, "matrix-profiles": list(profiles)}
            config.write_text(as_config(table, profiles), encoding="utf-8")
            _say(f"{config} has today's settings, and from that run:")
            _say(textwrap.indent(as_config(saved, profiles).rstrip(), "  "))
            chosen = {"matrix-profiles": list(profiles), **given, "config": str(config)}
            chosen.pop("profile", None)
            os.environ.pop("REMOTE_GPU_PROFILE", None)
        command = [arg for name, value in chosen.items() for arg in _options(name, value)]
        command += [f"--junitxml={_absolute(options.junitxml)}"] if options.junitxml else []
        provider = load_provider(_load(chosen, folder))

        _say(f"In {folder}:\n  remotegpu run {shlex.join([*command, *args])}")
        _say(_about_the_code(job, root, provider))
        if not (is_own or options.yes):
            _confirm(provider)
        os.chdir(folder)
        return run_pytest([*command, *args])


def _load(by_name: dict[str, Any], folder: Path) -> Settings:
    options = {destination(name): value for name, value in by_name.items()}
    return load_settings(argparse.Namespace(**options), os.environ, folder)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _given(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(options, destination(name)) for name in all_settings()}
    given.update({name: _absolute(given[name]) for name in _PATHS if given[name]})
    return {name: value for name, value in given.items() if value is not None}


def _find_folder(job: SavedJob, is_own: bool) -> tuple[Path, Path]:
    """The project that the current folder is in, and the job's folder in that."""
    here, saved = Path.cwd().resolve(), job.get("folder") or "."
    top = git(here, "rev-parse", "--show-toplevel")
    own = Path(job["root"]) if is_own and job.get("root") else None
    if own and (own / saved).is_dir():
        # Another checkout may lie inside the first, as a worktree does.
        inside = here.is_relative_to(own) and git(own, "rev-parse", "--show-toplevel") == top
        if inside or here == own / saved:
            return own, own / saved
    for root in [Path(top).resolve()] if top else [here, *here.parents]:
        if os.path.isdir(root / saved) and (folder := (root / saved).resolve()).is_relative_to(
            root
        ):
            return root, folder
    raise UsageError(
        f"The job ran in the folder {saved!r:.200}, which this project lacks. "
        "Run this inside a checkout of the job's project."
    )


def _saved_settings(
    report: Report, entries: list[Entry], today: Settings, provider: Provider, given: dict[str, Any]
) -> dict[str, Any]:
    """Those that the project and the environment would not give anyway."""
    job = report["job"]
    current = json.loads(json.dumps(today.for_report()))
    saved = {name: job["settings"][name] for name in all_settings() if name in job["settings"]}
    if unknown := [name for name, value in job["settings"].items() if value and name not in saved]:
        _say(f"This version has no such settings, and leaves them out: {abbreviate(unknown)}.")
    saved["shards"] = saved.get("shards") or "auto"
    current["shards"] = current["shards"] or "auto"
    if profiles_of(report):
        saved.pop("matrix-profiles", None)
    else:
        saved.update(_pins(job, report["tests"], entries, provider))
    if "type" in given or "matrix" in given:
        saved.update(type=current["type"], matrix=current["matrix"])
    differing = {}
    for name, value in saved.items():
        if name in _NOT_REPEATED or name in provider.unsupported or value == current[name]:
            continue
        if value in (None, [], False) or (value == "" and name not in ("install", "check")):
            _say(f"The job had no `{name}`, but it is set now, and that applies.")
        elif MASK in json.dumps(value) and name not in given:
            raise UsageError(f"The saved `{name}` has a masked secret. Give it with --{name}.")
        else:
            differing[name] = value
    return differing


def _saved_profiles(
    report: Report, entries: list[Entry], provider: Provider, given: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """The settings of each profile that has some of `entries`, or that the user has named."""
    saved = profiles_of(report)
    names = [name for name in saved if any(e.get("profile") in (name, None) for e in entries)]
    if saved and "matrix-profiles" in given:
        names = list(values.names(given["matrix-profiles"]))
    profiles = {}
    for name in names or saved:
        if name not in saved:
            raise UsageError(f"That run had no profile {name}. It had: {', '.join(saved)}.")
        own = {k: v for k, v in (saved[name].get("settings") or {}).items() if k in PER_PROFILE}
        job: SavedProfile = {**saved[name], "settings": {**report["job"]["settings"], **own}}
        tests, wanted = (
            [entry for entry in each if entry.get("profile") == name]
            for each in (report["tests"], entries)
        )
        own.update(_pins(job, tests, wanted, provider))
        replaced = {*given, *(("type", "matrix") if {"type", "matrix"} & set(given) else ())}
        profiles[name] = {key: value for key, value in own.items() if key not in replaced}
        if MASK in json.dumps(profiles[name]):
            raise UsageError(f"The profile {name} has a masked secret. Run pytest itself again.")
    return profiles


def _pins(
    job: SavedJob | SavedProfile, tests: list[Entry], entries: list[Entry], provider: Provider
) -> dict[str, Any]:
    """The GPU model and image that the job had, where its settings left them open."""
    pins: dict[str, Any] = {}
    if job.get("image") and not provider.traits.in_place:
        pins["image"] = job["image"]
    if matrix := job["settings"].get("matrix"):
        wanted = {model_key(entry.get("model")) for entry in entries}
        failed_on = [model for model in matrix if model_key(model) in wanted]
        every = len(entries) == len(tests) or "" in wanted
        pins["matrix"] = matrix if every or not failed_on else failed_on
    elif provider.traits.billed:
        gpus = Counter(entry["gpu"] for entry in entries if entry.get("gpu"))
        gpus = gpus or Counter(entry["gpu"] for entry in tests if entry.get("gpu"))
        if gpus:
            pins["type"] = [name for name, _ in gpus.most_common()]
    return pins


def _options(name: str, value: Any) -> Iterator[str]:
    option = f"--remote-gpu-{name}"
    if not takes_value(option):
        yield option
    elif isinstance(value, list):
        parts = list(map(str, value))
        repeats = all_settings()[name].repeatable
        yield from (f"{option}={part}" for part in (parts if repeats else [",".join(parts)]))
    else:
        yield f"{option}={int(value) if isinstance(value, float) and value.is_integer() else value}"


def _about_the_code(job: SavedJob, root: Path, provider: Provider) -> str:
    then, settings = job.get("commit"), provider.settings
    if settings.ref or settings.repo:
        source = settings.ref or settings.repo
        return f"It tests {source} as that is now. The saved run tested commit {str(then)[:12]}."
    now = git(root, "rev-parse", "-q", "--verify", "HEAD")
    if then != now:
        was, has = (f"commit {sha[:12]}" if sha else "no commit" for sha in (then, now))
        return f"The code has changed since that run: it tested {was}, and this tree has {has}."
    changes = digest_of_changes(root)
    if job.get("changes") is None or changes is None:
        return "It is not known whether uncommitted edits differ from that run's."
    if job["changes"] != changes:
        return "The code has changed since that run: its uncommitted files were different."
    return "The code is the same as in that run."


def _confirm(provider: Provider) -> None:
    settings = provider.settings
    where = "on THIS computer" if provider.traits.in_place else f"on {provider.name}"
    _say(f"This report was not made here, and whoever made it chose the command. It runs {where}.")
    by_profile = {f"{name}: ": settings.under(name) for name in settings.profiles} or {"": settings}
    for prefix, own in by_profile.items():
        for name in ("python", "install", "build", "check"):
            if command := getattr(own, name):
                _say(f"  {prefix}{name}: {command!r}")
    sent = (each for own in by_profile.values() for each in (*own.env, *own.secret))
    if names := list(dict.fromkeys(each for each in sent if "=" not in each)):
        _say(f"  It sends {count(len(names), 'variable')} of yours: {', '.join(names)}")
    if provider.traits.billed:
        _say(f"  It may spend {dollars(settings.budget)}.")
    if not sys.stdin.isatty():
        raise UsageError("Nothing was run. Read the command above, and add --yes to run it.")
    try:
        answer = input("Run it? [y/N] ")
    except EOFError:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise UsageError("Nothing was run.")
