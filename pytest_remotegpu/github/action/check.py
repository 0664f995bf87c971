"""The first step: finds out whose files are checked out, before anything has read them."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

from ...confinement import remove_links_out
from ...errors import RemoteGpuError, UsageError
from ...text import abbreviate
from ..api import ApiError, GitHub
from ..commands import command, set_outputs
from ..event import Event, PullRequest, read_event, variable
from . import inputs
from .checkouts import Remote, allow_other_owner, checkout_of, head_of, workspace
from .finish import set_status
from .plan import Plan
from .trust import reason_to_distrust
from .untrusted import in_base, is_in_tree


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


def _new_plan() -> Plan:
    matrix = json.loads(os.environ.get("JOB_MATRIX") or "null") or {}
    name, job, workflow = inputs.given("name"), variable("JOB"), variable("WORKFLOW_REF")
    what = [inputs.given(each) for each in ("working-directory", "args", "profile", "provider")]
    return Plan(
        label=f"gh-{variable('RUN_ID')}-{variable('RUN_ATTEMPT')}-{secrets.token_hex(4)}",
        identity=digest(name or [workflow.partition("@")[0], job, *what], matrix),
        title=", ".join([name or job, *map(str, matrix.values())]),
    )


def _approved(number: int, tree: Path, github: GitHub) -> PullRequest:
    """The pull request that the input names. The checkout must be its latest commit."""
    try:
        pull = github.pull_request(number)
    except ApiError as error:
        raise UsageError(f"Pull request {number} cannot be looked up. {error}") from None
    head = head_of(tree)
    if head != pull.head:
        found = f"commit {head[:7]}" if head else "no commit that git can read"
        raise UsageError(
            f"Pull request {number} is at commit {pull.head[:7]}, and the checkout has {found}. "
            "Review its latest commit, and check that one out."
        )
    return pull


def _distrust(plan: Plan, tree: Path, branch: str, token: str) -> None:
    """Make `tree` safe to read, and find the base branch's files."""
    plan.untrusted_tree = str(tree)
    if removed := remove_links_out(tree):
        text = f"These links could lead out of the checkout, and are removed: {abbreviate(removed)}"
        print(command("notice", text))
    named = inputs.given("config") or os.environ.get("REMOTE_GPU_CONFIG", "").strip()
    config = Path(plan.directory, os.path.expanduser(named)).resolve() if named else None
    if config and not is_in_tree(plan, config):
        plan.base = str(checkout_of(config.parent))
    else:
        plan.base = str((plan.folder / "base").resolve())
        try:
            Remote(variable("REPOSITORY"), token, plan.folder).clone(branch, Path(plan.base))
        except UsageError as error:
            raise UsageError(
                f"The checkout is not trusted, so its settings must come from the base branch. "
                f"{error} Check that branch out too, and name its pyproject.toml in `config`."
            ) from None
    if config:
        plan.variables["REMOTE_GPU_CONFIG"] = str(in_base(plan, config))


def _install_plugins(plan: Plan) -> None:
    """Installing a folder runs its code, so an untrusted one is taken from the base branch."""
    packages = []
    for line in filter(None, map(str.strip, inputs.given("plugins").splitlines())):
        name, bracket, extras = line.partition("[")
        path = workspace() / name
        if plan.untrusted_tree and os.path.lexists(path):
            line = f"{in_base(plan, path.resolve())}{bracket}{extras}"
        elif plan.untrusted_tree and "file:" in line:
            raise UsageError(f"In `plugins`, name {line} by its path, and not by a `file:` URL.")
        packages.append(line)
    if packages:
        pip = [sys.executable, "-Im", "pip", "install", "-q", "--disable-pip-version-check", "--"]
        folder = plan.folder if plan.untrusted_tree else workspace()
        if subprocess.call([*pip, *packages], cwd=folder):
            raise UsageError("pip could not install the input `plugins`. See the log.")


def _check(plan: Plan, event: Event, token: str) -> None:
    number = inputs.pull_request()
    plan.comment_on = (number or event.pull_request) if inputs.flag("comment") else None
    folder = workspace() / inputs.given("working-directory")
    plan.directory, tree = str(folder), checkout_of(folder)
    plan.variables.update(allow_other_owner(tree, plan.folder / "gitconfig"))
    plan.apply_variables()
    pull = _approved(number, tree, GitHub(token)) if number else None
    if pull:
        plan.status_on = pull.head
        set_status(plan, GitHub(token), "pending", "GPU tests are running")
    is_fork_target = event.from_fork and event.name == "pull_request_target"
    if is_fork_target and head_of(tree) in (None, variable("SHA")):
        raise UsageError(
            "Under pull_request_target the checkout is the base branch, so a pass would say "
            "nothing about the pull request. Use the workflow for forks in docs/forks.md."
        )
    if reason := reason_to_distrust(inputs.trusted(), event, pull, tree, token, plan.folder):
        text = f"{reason} The settings come from the base branch, and no secret is sent."
        print(command("notice", text, title="The checkout is not trusted"))
        _distrust(plan, tree, pull.base_branch if pull else event.base_branch, token)
    _install_plugins(plan)


def check() -> int:
    plan = _new_plan()
    plan.save()
    # An earlier use of the action in this job may have left these.
    shutil.rmtree(plan.history, ignore_errors=True)
    plan.baseline.unlink(missing_ok=True)
    try:
        _check(plan, read_event(), inputs.take_secret("github-token"))
    except RemoteGpuError as error:
        plan.refusal = str(error)
    plan.save()
    set_outputs({"label": plan.label, "results": plan.report.parent})
    return 0
