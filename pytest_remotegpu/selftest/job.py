"""The job of a trial: a throwaway project whose one test file is `probes.py`."""

from __future__ import annotations

import base64
import os
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ..core.shards.plan import PlannedFile
from ..errors import UsageError
from ..job.arguments import Arguments
from ..job.job import Job
from ..job.request import PytestOptions, Request
from ..job.source import Source
from ..job.spec import Specs
from ..project.commit import Commit
from ..protocol.spec import Shard
from ..providers.base import MACHINE_HOME, Provider
from ..providers.boot import standalone
from . import probes

_TEST_FILE, _CONFIG = "test_probes.py", "pytest.ini"
_NOISE = "REMOTE_GPU_NOISE"
# More than one request of the HTTP link carries.
UPLOAD_BYTES = 2 << 20


def probes_for(provider: Provider, is_thorough: bool) -> list[str]:
    """By their names without `test_`. A trial that is not thorough checks only its link."""
    traits, is_live = provider.traits, provider.settings.link != "logs"
    wanted = {
        "contents": is_thorough,
        "watchdog": traits.billed,
        "variables": True,
        "burst": not is_live,
        "kernel": is_thorough,
        "crash": is_thorough,
        "after_crash": is_thorough,
        # Last, so that no other line pushes its own out of the log's tail.
        "log": is_thorough and is_live and ("logs" in traits.links or traits.mirrors_journal),
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def _expected_contents(provider: Provider) -> dict[str, str]:
    """By the probe's names. It is empty unless the image is one of the provider's table."""
    table = provider.traits.images.table if provider.traits.images else ()
    image = next((each for each in table if each.name == provider.image), None)
    if not image:
        return {}
    expected = {"Python": image.python, "nvcc": f"{image.cuda:.1f}"}
    if image.torch:
        expected.update({"torch": image.torch.version, "torch's CUDA": f"{image.torch.cuda:.1f}"})
    return expected


class _EmbeddedSource(Source):
    """On the logs link the files travel in the request, so no repository is needed."""

    def find_commit(self) -> Commit:
        return Commit("the selftest", "")

    @cached_property
    def clone_command(self) -> str:
        texts = {name: (self._layout.root / name).read_text() for name in (_CONFIG, _TEST_FILE)}
        return " && ".join(
            f"printf %s {shlex.quote(text)} > {name}" for name, text in texts.items()
        )


def make_job(provider: Provider, folder: Path, names: Sequence[str]) -> Job:
    """`folder` is the `root` of the provider's settings, and does not exist yet."""
    folder.mkdir()
    (folder / _CONFIG).write_text("[pytest]\n")
    (folder / "upload.bin").write_bytes(os.urandom(UPLOAD_BYTES))
    test_file = folder / _TEST_FILE
    test_file.touch()
    # A run needs a test, even if it is to end before that.
    ids = [f"{_TEST_FILE}::test_{name}" for name in names or ["after_crash"]]
    request = Request(
        Arguments(ids, [], ids),
        folder,
        folder,
        folder / _CONFIG,
        {_TEST_FILE: PlannedFile(1, len(ids))},
        PytestOptions(streams_output=False),
    )
    job = Job(request, provider, {}, _EmbeddedSource)
    # Only now is the image chosen. The file is packed or embedded later.
    expected = {
        "contents": _expected_contents(provider),
        "home": MACHINE_HOME,
        "is_container": provider.traits.billed,
    }
    test_file.write_text(f"{standalone(probes)}\nEXPECTED = {expected!r}\n", newline="\n")
    return job


class FullSizeSpecs(Specs):
    """Makes the logs link's request as large as any run's can be, with a variable of noise."""

    def for_logs_link(self, shard: Shard, gpus: int) -> tuple[str, dict[str, str]]:
        traits = self._job.provider.traits
        noise = base64.b64encode(os.urandom(traits.variables_room + traits.loader_room)).decode()
        self._variables[_NOISE] = ""
        request = super().for_logs_link(shard, gpus)
        # How well the noise compresses is not known, so its length is found by bisection.
        fits, too_long = 0, len(noise)
        while too_long - fits > 1:
            length = (fits + too_long) // 2
            self._variables[_NOISE] = noise[:length]
            try:
                request, fits = super().for_logs_link(shard, gpus), length
            except UsageError:
                too_long = length
        return request
