"""Builds the run of a checkout that is not trusted, from the base branch's files alone.

`prepare` reads the arguments and the settings in the base branch's checkout, as it would for a
trusted run. `restrict` then writes the settings that are allowed to one file, and gives the local
pytest the base branch's config. The checkout's own config files are read only on the machines.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...cli.launcher import LocalArguments, local_arguments, with_last_options
from ...errors import UsageError
from ...job.profile import PER_PROFILE, settings_by_profile
from ...job.source import choose_link
from ...options import takes_value
from ...providers import Provider, load_provider
from ...registry import all_settings
from ...settings import Settings, as_config, load_settings
from ..commands import command
from .checkouts import checkout_of, head_of
from .plan import Plan

# Settings that the run does not get from its file. `repo` and `ref` would test other code, and
# `sync-back` would let its tests change the checkout that later steps use. With `cache`, their
# output would run on the machines of later runs.
_LEFT_OUT = (
    "cache",
    "config",
    "profile",
    "label",
    "report",
    "keep",
    "secret",
    "repo",
    "ref",
    "sync-back",
)


def is_in_tree(plan: Plan, path: Path) -> bool:
    """Whether a resolved path is the untrusted checkout's, and not a checkout's inside that."""
    tree = Path(plan.untrusted_tree)
    return path.is_relative_to(tree) and checkout_of(path) == tree


def in_base(plan: Plan, path: Path) -> Path:
    """For a resolved path in the untrusted checkout, the base branch's file of that name."""
    return plan.base / path.relative_to(plan.untrusted_tree) if is_in_tree(plan, path) else path


def in_tree(plan: Plan, path: Path) -> Path:
    """For a path in the base branch's checkout, the untrusted checkout's file of that name."""
    path = path.resolve()
    if path.is_relative_to(plan.base) and not is_in_tree(plan, path):
        return plan.untrusted_tree / path.relative_to(plan.base)
    return path


def enter_base(plan: Plan) -> None:
    """Go to the working directory in the base branch, or as near to it as that branch has."""
    here = in_base(plan, Path(plan.directory).resolve())
    os.chdir(next(folder for folder in (here, *here.parents) if folder.is_dir()))


def base_arguments(plan: Plan, args: Sequence[str]) -> LocalArguments:
    """Like `local_arguments`, with pytest's config from the base branch or else an empty one."""
    local = local_arguments(args)
    ini, rootdir = local.config.inipath, local.config.rootpath.resolve()
    # An absolute path in the arguments, or a search upwards, can lead pytest to the checkout.
    if not ini or is_in_tree(plan, ini.resolve()) or is_in_tree(plan, rootdir):
        ini = in_base(plan, ini.resolve()) if ini else None
        if not ini or not ini.is_file():
            ini = plan.folder / "pytest.ini"
            ini.write_text("[pytest]\n")
        rootdir = in_base(plan, rootdir)
        rootdir = rootdir if rootdir.is_relative_to(plan.base) and rootdir.is_dir() else Path.cwd()
        local = local_arguments(with_last_options(args, [f"-c{ini}", f"--rootdir={rootdir}"]))
    # pytest would read these later, in the untrusted checkout.
    if unread := [arg for arg in local.args if arg.startswith("@")]:
        raise UsageError(
            f"The base branch lacks the file of arguments {unread[0]}. Merge it first."
        )
    return local


def refuse_provider(provider: Provider) -> None:
    if why := provider.traits.danger_from_tests:
        raise UsageError(
            f"A checkout that is not trusted cannot use provider {provider.name}: {why}. "
            "Set the input `provider` to vast, runpod or hf."
        )


def _public_variables(settings: Settings, rootdir: Path) -> list[str]:
    """The `env` entries whose values stand in the base branch's file. Others may be secrets."""
    chosen = argparse.Namespace(
        remote_gpu_config=settings.config, remote_gpu_profile=settings.profile
    )
    public = [entry for entry in load_settings(chosen, {}, rootdir).env if "=" in entry]
    _warn_of([each for each in (*settings.env, *settings.secret) if each not in public])
    return public


def _public_profile(settings: Settings, name: str) -> dict[str, object]:
    table = settings.of_profile(name)
    if "env" in table:
        entries = settings.under(name).env
        table["env"] = [entry for entry in entries if "=" in entry]
        _warn_of([entry for entry in entries if "=" not in entry])
    return {key: value for key, value in table.items() if key in PER_PROFILE}


def _warn_of(withheld: Sequence[str]) -> None:
    if withheld:
        names = ", ".join(entry.partition("=")[0] for entry in withheld)
        text = (
            f"A checkout that is not trusted does not get {names}. If one is no secret, "
            "write it as NAME=VALUE under `env` in the base branch's [tool.remotegpu]."
        )
        print(command("warning", text))


def _write_settings(plan: Plan, settings: Settings, rootdir: Path) -> None:
    tree, here = Path(plan.untrusted_tree), Path(plan.directory)
    if settings.config and is_in_tree(plan, Path(settings.config).resolve()):
        raise UsageError(f"{settings.config} is not trusted. Name it with the input `config`.")
    if settings.image_login:
        raise UsageError(
            "`image-login` is a secret, which a checkout that is not trusted must not be near. "
            "Use a public image for it."
        )
    root = in_tree(plan, Path(os.path.expanduser(settings.root))) if settings.root else tree
    if not root.is_relative_to(tree):
        raise UsageError(f"`root` is outside the checkout, which is not trusted: {root}")
    # Now, since the file will not tell what the workflow has set from what the config has.
    settings_by_profile(settings, in_place=False)
    values = settings.for_report()
    table = {name: values[name] for name in settings.origins if name not in _LEFT_OUT}
    table.update(root=str(root), env=_public_variables(settings, rootdir))
    profiles = {name: _public_profile(settings, name) for name in settings.profiles}
    if settings.baseline:
        table["baseline"] = str(here / os.path.expanduser(settings.baseline))
    plan.settings_file.write_text(as_config(table, profiles))
    if choose_link(load_provider(_read_settings(plan))) == "logs":
        # With a `ref`, the links that were removed do not count as uncommitted work.
        plan.settings_file.write_text(as_config({**table, "ref": head_of(tree)}, profiles))


def _read_settings(plan: Plan) -> Settings:
    return load_settings(argparse.Namespace(remote_gpu_config=str(plan.settings_file)), {}, None)


def _without_settings(args: Sequence[str]) -> Iterator[str]:
    options, remaining = {each.option for each in all_settings().values()}, iter(args)
    for arg in remaining:
        if arg.partition("=")[0] not in options:
            yield arg
        elif arg in options and takes_value(arg):
            next(remaining, None)


def _coverage_config(plan: Plan, named: str | None) -> Path:
    """The base branch's. Coverage's config names files to write and to delete, and plugins."""
    from coverage import Coverage, CoverageException

    try:
        found = Coverage(config_file=named or True).config.config_file
    except CoverageException as error:
        raise UsageError(f"The base branch's coverage config cannot be read: {error}") from None
    if found:
        return in_base(plan, Path(found).resolve())
    empty = plan.folder / "coveragerc"
    empty.touch()
    return empty


def restrict(
    plan: Plan, local: LocalArguments, settings: Settings, coverage_config: str | None
) -> list[str]:
    """Complete the plan, and return the local pytest's arguments. Call it in the base branch."""
    config, here = local.config, Path(plan.directory).resolve()
    _write_settings(plan, settings, config.rootpath)
    rootdir = in_tree(plan, config.rootpath)
    plan.rootdir = str(rootdir if is_in_tree(plan, rootdir) and rootdir.is_dir() else here)
    plan.pytest_cache = str(plan.folder / "pytest-cache")
    plan.variables.update({name: None for name in os.environ if name.startswith("REMOTE_GPU_")})
    plan.variables.update(
        REMOTE_GPU_CONFIG=str(plan.settings_file),
        # The proxy may pass this token on to the container.
        HF_PROXY_TOKEN=None,
        # A self-hosted runner's host history and kept machines are not for this run.
        XDG_CACHE_HOME=str(plan.folder / "cache"),
        XDG_STATE_HOME=str(plan.folder / "state"),
        # Data files that the checkout brings along must not be combined with the run's.
        COVERAGE_FILE=str(plan.folder / "coverage"),
    )
    options = [
        f"-c{config.inipath}",
        f"--rootdir={plan.rootdir}",
        f"--override-ini=cache_dir={plan.pytest_cache}",
    ]
    if any(arg.startswith("--cov") for arg in local.args):
        options.append(f"--cov-config={_coverage_config(plan, coverage_config)}")
    return with_last_options(list(_without_settings(local.args)), options)
