"""Chooses the link, and with it what the machines test: the working tree or a commit."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from ..errors import UsageError
from ..project.commit import Commit, clone_command, find_commit
from ..project.gaps import gaps_in_clone, gaps_in_upload
from ..project.git import git, refusal_of_owner
from ..project.worktree import WorkTree, find_work_tree
from ..providers.base import Provider
from ..text import abbreviate
from .layout import Layout
from .unsent import Unsent, read_source

_NO_SSH = "The live link needs ssh and ssh-keygen, which are not installed."


def choose_link(provider: Provider) -> str:
    """`auto` stands for the provider's live link."""
    settings, traits = provider.settings, provider.traits
    link, names_commit = settings.link, settings.ref or settings.repo
    if link == "auto" and (names_commit or not traits.live_link):
        link = "logs"
    if link not in ("auto", *traits.links):
        why = ", which `repo` and `ref` need" if names_commit and link == "logs" else ""
        has = " and ".join(traits.links)
        raise UsageError(f"Provider {provider.name} has no link={link}{why}; it has {has}.")
    if link != "logs" and names_commit:
        raise UsageError(f"link={link} tests the working tree. Leave out `repo` and `ref`.")
    return link


class Source:
    def __init__(self, provider: Provider, layout: Layout) -> None:
        self._layout, self._keys = layout, provider.secrets
        self._settings = settings = provider.settings
        # A live link has a tree, and the logs link a commit. Tests that run in place have neither.
        self.tree: WorkTree | None = None
        self.commit: Commit | None = None
        self._lacks_ssh = False
        traits = provider.traits
        live = traits.live_link
        self._use_live_link = f"Use link={live}." if live else "Use another provider."
        link = choose_link(provider)
        self.may_fall_back = link == "auto" and "logs" in traits.links
        if link == "logs":
            self.commit = self.find_commit()
        elif traits.needs_ssh_key and not all(map(shutil.which, ("ssh", "ssh-keygen"))):
            self.commit = self._commit_without_ssh()
        elif not traits.in_place:
            self.tree = find_work_tree(settings, layout.root, layout.is_output)

    @property
    def live(self) -> bool:
        return self.tree is not None or self.commit is None

    @property
    def in_place(self) -> bool:
        return self.tree is None and self.commit is None

    def insist_on_live_link(self, what: str) -> None:
        if not self.live:
            raise UsageError(
                f"{what} needs a live link, and this run would use the logs link. "
                f"{self._use_live_link}"
            )
        self.may_fall_back = False

    @cached_property
    def clone_command(self) -> str:
        assert self.commit
        return clone_command(self.commit, self._layout.root)

    def _commit_without_ssh(self) -> Commit:
        if not self.may_fall_back:
            raise UsageError(f"{_NO_SSH} Install the OpenSSH client.")
        self._lacks_ssh = True
        try:
            return self.find_commit()
        except UsageError as problem:
            raise UsageError(f"{_NO_SSH} The logs link will not do either. {problem}") from None

    def find_commit(self) -> Commit:
        settings, layout = self._settings, self._layout
        if settings.secret:
            raise UsageError(
                "A `secret` cannot travel on the logs link, where anyone with the account's "
                f"instance list could read it. {self._use_live_link}"
            )
        if settings.include and not settings.ref:
            raise UsageError(
                f"The logs link cannot send the files in `include`. {self._use_live_link}"
            )
        top = git(layout.rootdir, "rev-parse", "--show-toplevel")
        if top and layout.root != Path(top).resolve():
            raise UsageError("The logs link clones the whole repository. Leave out `root`.")
        return find_commit(settings, layout.root, layout.is_output)

    @cached_property
    def unsent(self) -> Unsent | None:
        """None where the tests run in place, or on another commit than the one that is here."""
        if self.tree:
            return Unsent(self._layout, self._settings, self.tree.files, self.tree)
        if self.commit and not self._settings.ref:
            tracked = git(self._layout.root, "ls-files", "-z", "--recurse-submodules")
            return (
                Unsent(self._layout, self._settings, tracked.split("\0"), None) if tracked else None
            )
        return None

    def notices(self, test_sources: Sequence[Path]) -> Iterator[str]:
        """What the user has here and the machines will not. Raises if that includes tests."""
        root, tree = self._layout.root, self.tree
        if self._lacks_ssh:
            yield f"{_NO_SSH} Using the logs link."
        if tree:
            if refusal := refusal_of_owner(root):
                yield refusal
            if tree.credentials_left_out:
                yield (
                    f"Not uploaded, as they look like credentials: "
                    f"{abbreviate(tree.credentials_left_out)}. To send one, name it in `include`."
                )
            if tree.links_to_outside:
                links = abbreviate(tree.links_to_outside)
                yield f"These links lead out of `root`, to nothing: {links}."
            if tree.scripts_with_crlf:
                yield (
                    "These scripts have Windows line endings (CRLF), and Linux can't run them: "
                    f"{abbreviate(tree.scripts_with_crlf)}. Give them `eol=lf` in .gitattributes, "
                    "and check them out again."
                )
            yield from gaps_in_upload(root, tree.lfs_pointers)
            for path in test_sources:
                if any(key.encode() in read_source(path) for key in self._keys):
                    raise UsageError(
                        f"{path} holds the account key, so it cannot be sent. Take the key out."
                    )
        elif self.unsent:
            yield from gaps_in_clone(root)
        yield from self.unsent.check(test_sources) if self.unsent else ()
