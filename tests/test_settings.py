import argparse
import contextlib
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_remotegpu import values
from pytest_remotegpu.cli import _parser, main
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.options import destination
from pytest_remotegpu.registry import all_settings
from pytest_remotegpu.settings import load_settings


def load(folder, toml=None, environ=(), **options):
    if toml is not None:
        (folder / "pyproject.toml").write_bytes(toml.encode() if isinstance(toml, str) else toml)
    namespace = argparse.Namespace(**{destination(k): v for k, v in options.items()})
    return load_settings(namespace, dict(environ), folder)


def test_precedence(tmp_path):
    toml = """
        [tool.remotegpu]
        budget = 1
        retries = 1
        lease = 1
        poll = 1
        profiles.ci = {budget = 2, retries = 2, lease = 2}
    """
    environ = {"REMOTE_GPU_BUDGET": "3", "REMOTE_GPU_RETRIES": "3", "REMOTE_GPU_PROFILE": "ci"}
    settings = load(tmp_path, toml, environ, budget="4")
    assert (settings.budget, settings.retries, settings.lease, settings.poll) == (4, 3, 2, 1)
    assert (settings.timeout, settings.provider, settings.shards) == (3600, "vast", None)


def test_a_named_config_replaces_the_nearest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/pyproject.toml").write_text("[project]")
    (tmp_path / "ci/gpu.toml").write_text("[tool.remotegpu]\nreport = 'r'\nprofiles.a.budget = 5")
    variables = {"REMOTE_GPU_CONFIG": "ci/gpu.toml"}
    settings = load(tmp_path, "[tool.remotegpu]\nretries = 9", variables, profile="a")
    assert (settings.budget, settings.retries, settings.report) == (5, 3, str(tmp_path / "ci/r"))
    assert load(tmp_path, environ=variables, config="ci/pyproject.toml").report is None
    assert load(tmp_path, environ={"REMOTE_GPU_CONFIG": ""}).retries == 9


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "which is not a file"),
        ("budget = 1", "has no [tool.remotegpu]"),
        ("[tool.remotegpu]\nconfig = 'other.toml'", "cannot name another file"),
    ],
)
def test_a_named_config_that_cannot_be_used(tmp_path, text, words):
    if text:
        (tmp_path / "gpu.toml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(words)):
        load(tmp_path, config=str(tmp_path / "gpu.toml"))


@pytest.mark.parametrize("command", ["offers", "ps", "reap", "logs 1", "doctor", "shell"])
def test_commands_read_the_named_config(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpu.toml").write_text("[tool.remotegpu]\nprovider = 'absent'")
    assert main([*command.split(), "--config=gpu.toml"]) == 4
    assert "There is no provider absent" in "".join(capsys.readouterr())


def test_every_command_that_takes_a_profile_takes_a_config():
    def parsers(parser):
        yield parser
        for action in parser._actions:
            if isinstance(action.choices, dict):
                yield from (each for child in action.choices.values() for each in parsers(child))

    options = [each._option_string_actions for each in parsers(_parser())]
    assert {"--config" in each for each in options if "--profile" in each} == {True}


def test_an_empty_variable_is_unset_except_for_commands(tmp_path):
    settings = load(tmp_path, environ={"REMOTE_GPU_BUDGET": "", "REMOTE_GPU_INSTALL": ""})
    assert (settings.budget, settings.install, settings.check) == (2, "", None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it(tmp_path, encoding):
    toml = (
        '\r\n[tool.RemoteGPU]\r\n\r\nMax_Price = " $0.50 "\r\nlink = "SSH"\r\nreport = "r.json"\r\n'
    )
    (tmp_path / "sub").mkdir()
    load(tmp_path, toml.encode(encoding))
    settings = load(tmp_path / "sub")
    assert (settings.max_price, settings.link) == (0.5, "ssh")
    assert settings.report == str(tmp_path / "r.json")


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("bugdet = 1", "unknown key bugdet. Did you mean budget?"),
        ("budget = -1", "Bad value -1 for budget under [tool.remotegpu] in"),
        ("budget = nan", "dollars above zero"),
        ("shards = true", "Bad value True for shards"),
        ("profile = 'x'", "has no [tool.remotegpu.profiles.x]"),
        ("profiles.a.shard = 1", "profiles.a] in"),
        ("python = 3.10", "in quotes"),
        ("max-price = 1\nmax_price = 2", "twice"),
        ("budget = ", "cannot be read"),
    ],
)
def test_errors_name_the_file_and_the_key(tmp_path, toml, words):
    with pytest.raises(UsageError, match=re.escape(words)) as error:
        load(tmp_path, f"[tool.remotegpu]\n{toml}")
    assert "pyproject.toml" in str(error.value)


def test_a_bad_secret_is_not_shown(tmp_path):
    with pytest.raises(UsageError) as error:
        load(tmp_path, secret=["hush-hush"])
    assert "hush" not in str(error.value)


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (values.duration, [90, "90", "90s", "1.5m", "1m30s", " 1M 30S "], 90),
        (values.money, [0.5, "0.5", "$0.50", ".5"], 0.5),
        (values.size, [8, "8", "8GB", "8 GiB", "8g", "8000MB"], 8),
        (values.version, [12.4, "12.4", "12.4.1"], 12.4),
        (values.names, ["a,b", ["a", "b"], "a\r\n\r\nb", " a , b,"], ("a", "b")),
        (values.variables, ["A,B\nC=1,2", ["A", "B", "C=1,2"]], ("A", "B", "C=1,2")),
    ],
)
def test_spellings(parse, spellings, value):
    assert [parse(each) for each in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("wanted", "offered", "matches"),
    [
        ("nvidia-geforce-rtx_4090", "RTX 4090", True),
        ("4090", "RTX 4090", True),
        ("RTX 4090", "RTX 4090D", False),
        ("RTX 3060", "RTX 3060 Ti", False),
        ("a100", "A100 SXM4", True),
        ("A10", "A100 PCIE", False),
        ("T4", "Tesla T4", True),
        ("L4", "L40", False),
    ],
)
def test_gpu_names(wanted, offered, matches):
    assert values.gpu_matches(wanted, offered) == matches


@given(
    st.sampled_from([values.duration, values.money, values.size, values.version]),
    st.one_of(
        st.text(), st.text("0123456789.e-+$ smhgb"), st.floats(), st.integers(), st.booleans()
    ),
)
def test_an_amount_is_positive_and_finite_or_refused(parse, value):
    with contextlib.suppress(ValueError):
        assert 0 < parse(value) < 1e9


@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59))
def test_durations_add_up(hours, minutes, seconds):
    assert values.duration(f"{hours}h{minutes}m{seconds}s") == hours * 3600 + minutes * 60 + seconds


@given(st.sampled_from([*all_settings()]), st.text())
def test_any_value_is_taken_or_refused_by_name(tmp_path, name, value):
    try:
        load(tmp_path, environ={destination(name).upper(): value})
    except UsageError as problem:
        assert destination(name).upper() in str(problem) or "profile" in name  # noqa: PT017


@pytest.mark.parametrize(
    "addopts", ["", "--remote-gpu-partition gpu --remote-gpu-acme-args='-a b' --remote-gpu-debug"]
)
def test_when_off_the_plugin_imports_next_to_nothing(project, addopts):
    project.write(
        {
            "pytest.ini": f"[pytest]\naddopts = {addopts}\ntestpaths = checks",
            "checks/conftest.py": "def pytest_addoption(parser): parser.addoption('--mine')",
            "checks/test_a.py": """
                import sys
                def test_a():
                    ours = [name for name in sorted(sys.modules) if "remotegpu" in name]
                    assert [name.removeprefix("pytest_remotegpu") for name in ours] == [
                        "", ".hookspecs", ".options", ".plugin", ".values"
                    ]
            """,
        }
    )
    result = project.pytest("--mine=1")
    assert (result.code, " 1 passed in " in result.output) == (0, True), result


def test_a_run_imports_the_code_of_no_other_provider():
    script = (
        "import argparse, sys; from pytest_remotegpu import providers, settings;"
        "chosen = argparse.Namespace(remote_gpu_provider='local');"
        "providers.load_provider(settings.load_settings(chosen, {}, None)); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if name == "requests" or name.endswith(".provider")] == []


def test_help_lists_the_options_of_providers(project):
    assert "--remote-gpu-partition=PARTITION" in project.pytest("--help").output
