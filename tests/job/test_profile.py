"""What each profile of a matrix gets, and what is refused before renting."""

import argparse

import pytest

from pytest_remotegpu.core.shards.plan import PlannedFile
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.job.arguments import Arguments
from pytest_remotegpu.job.job import Job
from pytest_remotegpu.job.request import Request
from pytest_remotegpu.providers import load_provider
from pytest_remotegpu.settings import load_settings


@pytest.fixture
def make_job(project, monkeypatch):
    monkeypatch.setenv("VAST_API_KEY", "dummy-account-key")

    def make(*lines, **options):
        table = ["[tool.remotegpu]", "matrix-profiles = 'a, b'", "profiles.b.env = 'B=1'", *lines]
        project.write({"pyproject.toml": "\n".join(table)}, test_a="")
        given = argparse.Namespace(**{f"remote_gpu_{k}": v for k, v in options.items()})
        settings = load_settings(given, {}, project.path)
        files = {"test_a.py": PlannedFile(1)}
        request = Request(Arguments([], [], []), project.path, project.path, None, files)
        return Job(request, load_provider(settings), {})

    return make


def test_each_profile_is_laid_over_the_rest(make_job):
    job = make_job(
        "with = 'shared'",
        "matrix = 'T4, A100'",
        "profiles.a = {with = 'torch==2.4.1', image = 'i:1', matrix = 'L4', max-price = 9}",
        "profiles.b.type = 'H100'",
        max_price="1",
    )
    a, b = job.profiles.values()
    assert list(map(str, job.plans)) == ["a, L4", "b, T4", "b, A100"]
    assert "torch==2.4.1" in a.recipe.install
    assert ("shared" in a.recipe.install, "shared" in b.recipe.install) == (False, True)
    assert a.provider.image == "i:1" != b.provider.image
    assert (a.variables, b.variables, a.settings.max_price) == ({}, {"B": "1"}, 1)
    assert "the `type` of b has no effect" in " ".join(job.notices)


@pytest.mark.parametrize(
    ("line", "options", "reason"),
    [
        ("", {}, r"no \[tool.remotegpu.profiles.a\]. It has: b"),
        ("profiles.a.budget = 50", {}, "profile a sets `budget`"),
        ("profiles.a.provider = 'local'", {}, "profile a sets `provider`"),
        ("profiles.a.vram = 'much'", {}, r"vram under \[tool.remotegpu.profiles.a\]"),
        ("profiles.a.with = 'x'", {"with": ["y"]}, "--remote-gpu-with would replace"),
        ("profiles.'a]' = {}", {"matrix_profiles": "a]"}, "Rename it"),
        ("profiles.a.with = 'x'", {"provider": "local"}, "into one environment"),
        ("profiles.a.build = 'make'", {"provider": "local"}, "in one folder"),
        ("profiles.a.image = 'i'", {"provider": "local"}, "provider local runs none"),
        ("profiles.a.matrix = 'T4'", {"provider": "local"}, "cannot honour matrix under"),
    ],
)
def test_refusals(make_job, line, options, reason):
    with pytest.raises(UsageError, match=reason):
        make_job(line, **options)
