"""What plain pytest would use and the machines would not get, as a job finds it before renting."""

import pytest
from _pytest.config import _prepareconfig

from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.frontend.config.request import make_request
from pytest_remotegpu.job.arguments import Arguments
from pytest_remotegpu.job.job import Job
from pytest_remotegpu.providers import load_provider
from tests.project.test_source import settings_of

KEY = "dummy-account-key"
TEST = "def test_a(): pass"


@pytest.fixture
def notices(project, monkeypatch):
    """Writes the files, and returns the warnings of a job in that project."""
    monkeypatch.setenv("VAST_API_KEY", KEY)
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def notices(files, ignored, *args, **settings):
        project.write({"pytest.ini": "[pytest]", ".gitignore": ignored, "tests/test_a.py": TEST})
        project.write(files)
        config = _prepareconfig(["--noconftest", "--capture=no", *args])
        arguments = Arguments([*args], [], [arg for arg in args if arg[0] != "-"])
        provider = load_provider(settings_of(project, **settings))
        return "\n".join(Job(make_request(config, arguments), provider, {}).notices)

    return notices


@pytest.mark.parametrize(
    ("name", "ignored", "cause"),
    [
        ("tests/local/deep/test_b.py", "local/", "tests/local/"),
        ("tests/test_b.py", "test_b.py", "tests/test_b.py"),
        ("conftest.py", "conftest.py", "conftest.py"),
        ("tests/test_doc.txt", "*.txt", "tests/test_doc.txt"),
        ("pytest.ini", "*.ini", "pytest.ini"),
    ],
)
def test_an_ignored_test_is_refused_unless_included_or_excluded(notices, name, ignored, cause):
    files = {name: "# >>> 1"}
    with pytest.raises(UsageError, match=rf'{name}\. .* include = \["{cause}"\]'):
        notices(files, ignored)
    assert notices(files, ignored, include=cause) == ""
    assert notices(files, ignored, exclude=cause).endswith(f"will not run: {name}.")


def test_what_pytest_would_not_run_is_not_missed(notices):
    files = {
        "build/test_b.py": TEST,
        "test_output.txt": "",
        "old/test_c.py": TEST,
        "_version.py": "",
    }
    assert (
        notices(files, "build\nold\n*.txt\n_version.py", "--ignore=old", "--doctest-modules") == ""
    )


def test_links_are_followed_as_pytest_follows_them(project, notices):
    project.write({"store/cases/test_b.py": TEST, "../outside/test_c.py": TEST, "tests/x": ""})
    (project.path / "tests/loop").symlink_to("..")
    (project.path / "tests/linked").symlink_to("../store/cases")
    assert notices({}, "", "tests") == ""
    for ignored, cause in (("store", "store/"), ("linked", "tests/linked")):
        with pytest.raises(UsageError, match=rf'tests/linked/test_b.py.* include = \["{cause}"\]'):
            notices({}, ignored, "tests")
        assert notices({}, ignored, "tests", include=cause) == ""
    (project.path / "tests/far").symlink_to(project.base / "outside")
    with pytest.raises(UsageError, match=f"`root` to a folder that holds {project.base}/outside"):
        notices({}, "", "tests")


def test_a_test_that_holds_the_account_key(notices):
    with pytest.raises(UsageError, match=r"test_b\.py holds the account key"):
        notices({"tests/test_b.py": f"key = {KEY!r}"}, "")


DATA = dict.fromkeys(("tests/data/a.npy", "tests/data/b.npy", "tests/data/README", "other.npy"), "")
HERE = "Path(__file__).parent"
MARK = "@pytest.mark.parametrize('path', {})\ndef test_b(path): pass"


@pytest.mark.parametrize(
    "source",
    [
        MARK.format(f"sorted(({HERE} / 'data').glob('*.npy'))"),
        MARK.format(f"{HERE}.rglob('*.npy')"),
        MARK.format("glob.glob('tests/data/*.npy')"),
        f"DATA = {HERE} / 'data'\ndef cases(): return list(DATA.iterdir())\n"
        + MARK.format("cases()"),
        "ALL = []\nfor n in os.listdir('tests/data'): ALL.append(n)\n" + MARK.format("ALL"),
        "@pytest.fixture(params=glob('tests/data/*'))\ndef case(request): pass",
        "def pytest_generate_tests(m): m.parametrize('x', glob('tests/data/*.npy'))",
    ],
)
def test_cases_that_are_made_from_ignored_files(notices, source):
    files = DATA | {"tests/test_b.py": source}
    with pytest.raises(UsageError, match=r'a.npy, tests/data/b.npy\..* = \["tests/data/\*.npy"\]'):
        notices(files, "*.npy")
    assert notices(files, "*.npy", include="tests/data/*.npy") == ""
    assert notices(files, "*.npy", exclude="*.npy") == ""


def test_cases_from_ignored_files_behind_a_link(project, notices):
    project.write(
        {"store/v2/a.npy": "", "tests/test_b.py": MARK.format("glob('tests/data/*.npy')")}
    )
    (project.path / "tests/data").symlink_to("../store/v2")
    with pytest.raises(UsageError, match=r'tests/data/a.npy\..* = \["store/"\]'):
        notices({}, "store")


@pytest.mark.parametrize(
    ("source", "is_named"),
    [
        (f"def test_b(): load({HERE} / 'data' / 'a.npy')", True),
        ("def test_b(): assert all(map(check, glob('tests/data/*.npy')))", True),
        (MARK.format(f"({HERE} / 'data').glob('*.json')"), False),
        ("def test_b(): assert batch['data']", False),
    ],
)
def test_other_ignored_files_are_named_if_a_test_mentions_them(notices, source, is_named):
    text = notices(DATA | {"tests/test_b.py": source}, "*.npy")
    assert ("tests/data/a.npy" in text and "include = " in text) if is_named else not text


def test_variables_that_the_tests_read(notices, monkeypatch):
    for name in ("TEST_DEVICE", "MODEL_TOKEN", "UNREAD", "SENT", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "x")
    monkeypatch.setenv("COPY_OF_IT", KEY)
    names = ["TEST_DEVICE", "MODEL_TOKEN", "SENT", "UNSET", "CUDA_VISIBLE_DEVICES"]
    names += ["VAST_API_KEY", "COPY_OF_IT"]
    files = {"conftest.py": f"import os; list(map(os.getenv, {names}))"}
    files["tox.ini"] = "[testenv]\ndeps = pytest\nsetenv =\n MODE = fast\n TMP_DIR = {env_tmp_dir}"
    lines = notices(files, "", env="SENT").split("\n")
    assert [line.partition("Add ")[2].removesuffix(" to [tool.remotegpu].") for line in lines] == [
        'env = ["TEST_DEVICE"]',
        'secret = ["MODEL_TOKEN"]',
        'env = ["MODE=fast"]',
    ]
