"""A pytest plugin that makes other plugins write their files into this process's own folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...protocol.runner import OUTPUT_FILE

if TYPE_CHECKING:
    from .plugin import Runner


class OutputRedirect:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def pytest_load_initial_conftests(self, args: list[str]) -> None:
        """The last value of an option counts, so this outranks `addopts` too."""
        runner = self.runner
        for index, name in enumerate(runner.job["output_files"]):
            if name.startswith("--"):
                path = f"{runner.order['scratch']}{OUTPUT_FILE}{index}"
                args.insert([*args, "--"].index("--"), f"{name}={path}")
