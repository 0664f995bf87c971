"""The settings and keys that a provider from another package declares."""

import json
import re
import subprocess
import sys

import pytest

from pytest_remotegpu import providers
from pytest_remotegpu.accounts import command_for
from pytest_remotegpu.cli import main
from pytest_remotegpu.providers import Provider, Setting, values
from pytest_remotegpu.providers.boot import standalone
from tests.providers.support import LAB, install_provider, settings_with
from tests.test_docs import TOP

KEY = "a-key-of-the-lab"


@pytest.fixture
def lab(project, monkeypatch):
    site = install_provider(project.base / "site", "lab", LAB)
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("LAB_KEY", KEY)
    project.environment.update(PYTHONPATH=str(site), LAB_KEY=KEY)
    project.write(test_a="import os\ndef test_a(): assert 'LAB_KEY' not in os.environ")
    return site


def test_a_setting_is_a_key_a_variable_and_an_option(project, lab, monkeypatch, capsys):
    def doctor(*options):
        assert main(["doctor", "--provider=lab", "--json", *options]) == 0
        return {row["check"]: row["detail"] for row in json.loads(capsys.readouterr().out)}

    assert doctor() == {
        "settings": "provider lab, lab-room=a",
        "key": "accepted",
        "door": "room a opens to ***",
    }
    project.write({"pyproject.toml": "[tool.remotegpu]\nLab_Room = 'B'"})
    assert doctor()["door"].startswith("room b")
    monkeypatch.setenv("REMOTE_GPU_LAB_ROOM", "c")
    assert doctor()["door"].startswith("room c")
    assert doctor("--lab-room=d")["door"].startswith("room d")
    assert main(["offers", "--provider=lab", "--lab-room=e"]) == 4
    assert "Bad value 'e' for --remote-gpu-lab-room: expected one of" in capsys.readouterr().err


def test_it_reaches_the_report_and_a_rerun_but_no_machine(project, lab):
    project.write({"pytest.ini": "[pytest]\naddopts = --remote-gpu-lab-quiet yes"})
    mounts = ("--remote-gpu-lab-mount", "a", "--remote-gpu-lab-mount=b,c")
    result = project.pytest("--remote-gpu", "--remote-gpu-provider=lab", *mounts)
    assert (result.code, result.totals) == (0, {"passed": 1}), result
    job = result.report["job"]
    assert [job["settings"][f"lab-{name}"] for name in ("room", "mount", "quiet")] == [
        "a",
        ["a", "b,c"],
        True,
    ]
    assert "a" not in job["args"]
    again = project.remotegpu("rerun", result.folder / "report.json")
    assert (again.code, again.report["job"]["settings"]["lab-mount"]) == (0, ["a", "b,c"]), again


def test_advice_to_reap_repeats_only_that_providers_settings(lab):
    table = settings_with(provider="lab", lab_room="b", lab_quiet="on").for_report()
    assert command_for("reap", table) == "remotegpu reap --provider=lab --lab-room=b"
    assert main(["reap", "--provider=lab", "--lab-room=b"]) == 0
    assert command_for("ps", {**table, "provider": "vast"}) == "remotegpu ps --provider=vast"


def test_its_key_reaches_no_test_on_another_provider(project, lab):
    assert project.local().code == 0
    refused = project.local("--remote-gpu-secret=LAB_KEY")
    assert (refused.code, "LAB_KEY is an account key" in refused.output) == (4, True), refused


def test_a_pytest_plugin_can_hold_the_provider(project):
    project.write({"../plugins/lab.py": LAB.replace("@hookimpl\n", "")}, test_a="def test(): pass")
    options = ("--remote-gpu", "--remote-gpu-provider=lab", "--remote-gpu-lab-room=e", "-p", "lab")
    result = project.pytest(*options, env={"PYTHONPATH": str(project.base / "plugins")})
    assert "Bad value 'e' for --remote-gpu-lab-room" in result.output


def test_a_broken_package_stops_only_its_own_provider(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(install_provider(tmp_path, "broken", "import absent"))
    monkeypatch.chdir(tmp_path)
    assert main(["reap", "--provider=local"]) == 0
    assert main(["reap", "--provider=broken"]) == 4
    assert "module broken cannot be loaded: ModuleNotFoundError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "members",
    [
        {"own_settings": [Setting("budget", values.money, None, "")]},
        {"own_settings": [Setting("Lab_Room", values.text, None, "")]},
        {"key_variables": "LAB_KEY"},
    ],
)
def test_a_wrong_declaration_is_refused_at_once(members):
    with pytest.raises(TypeError, match="Wrong"):
        type("Wrong", (Provider,), members)


@pytest.mark.parametrize("module", ["providers", "agent.boot.watchdog"])
def test_its_watchdog_runs_where_this_package_is_not_installed(tmp_path, monkeypatch, module):
    name = f"watchdog_from_{module[0]}"
    source = f"from pytest_remotegpu.{module} import Watchdog\nclass Own(Watchdog): pass\n"
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    program = standalone(__import__(name)) + "\nprint(Own({'home': '/h'}).home)"
    assert subprocess.check_output([sys.executable, "-I", "-S", "-c", program]) == b"/h\n"


def test_the_public_names_exist_and_are_those_in_the_manual():
    page = (TOP / "docs/providers/writing.md").read_text()
    table = page.partition("## Public names")[2].partition("\n## ")[0]
    cells = re.findall(r"(?m)^\| (`[^|]*) \|", table)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(providers.__all__)
    assert [name for name in providers.__all__ if not hasattr(providers, name)] == []
