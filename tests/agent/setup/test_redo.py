"""When a kept machine installs again, and when it does not."""

import json

import pytest

from tests.agent.setup.machines import Host

FILES = {"lib/__init__.py": "", "setup.py": "os.environ['USE_FAST']", "tests/test_a.py": ""}
COMPILE = "touch lib/hot.cpython-39.so"


class Kept(Host):
    def __init__(self, project, folder):
        super().__init__(folder)
        self.project = project
        self.settings = {"install": COMPILE, "env": {"PYTHONHASHSEED": "1"}}
        self.binary, self.built_at = self.root / "lib/hot.cpython-39.so", None

    def receive(self, files=(), **settings):
        """Whether the project was built anew."""
        self.project.write(dict(files))
        assert not self.set_up(self.project.path, **{**self.settings, **settings})
        before, self.built_at = self.built_at, self.binary.stat().st_mtime_ns
        return before != self.built_at


@pytest.fixture
def kept(project, tmp_path):
    kept = Kept(project, tmp_path / "host")
    assert kept.receive(FILES)
    return kept


@pytest.mark.parametrize(
    ("name", "again"),
    [
        ("lib/__init__.py", False),
        ("tests/test_a.py", False),
        ("README.md", False),
        ("lib/kernel.cuh", True),
        ("lib/kernel.cu.jinja", True),
        ("lib/kernel.tcc", True),
        ("lib/kernel.cl", True),
        ("csrc/generate_kernels.py", True),
        ("lib/hot.py", True),  # It has been compiled, and the binary is imported in its place.
    ],
)
def test_which_edits_call_for_an_install(kept, name, again):
    assert kept.receive({name: "new"}) == again


@pytest.mark.parametrize(
    ("name", "again"),
    [
        ("tools/emit.py", True),
        ("tools/tiles.py", True),
        ("tools/shapes.py", True),
        ("tools/tune.py", True),
        ("tools/fetch.sh", True),
        ("tools/plot.py", False),
        ("lib/__init__.py", False),
        ("lib/model.py", False),
    ],
)
def test_a_script_that_the_install_runs_is_a_build_file(kept, name, again):
    kept.receive(
        {
            "setup.py": "import lib\nfrom tools import (\n    emit,\n)\nopen('lib/__init__.py')",
            "lib/__init__.py": "from . import model",
            "tools/emit.py": "from .tiles import sizes\nimport os, shapes as s",
            "ext/CMakeLists.txt": "COMMAND python -m tools.tune\nCOMMAND sh ${ROOT}/tools/fetch.sh",
            "vendor/CMakeLists.txt": "# make sure\nCOMMAND python model.py",
            "Makefile": "plots:\n\tpython tools/plot.py",
        }
    )
    assert kept.receive({name: "new"}) == again


def test_a_makefile_leads_to_scripts_if_the_install_runs_it(kept):
    kept.settings["install"] = f"{COMPILE} || make kernels"
    kept.receive({"Makefile": "kernels:\n\tpython tools/emit.py"})
    assert [kept.receive({name: "new"}) for name in ("tools/emit.py", "other.py")] == [True, False]


@pytest.mark.parametrize("name", ["kernel.h", "compile.sh"])
def test_a_project_with_only_a_build_loses_its_old_binary(kept, name):
    kept.settings.update(install="", build=f"test -e lib/*.so || {COMPILE} || sh compile.sh")
    assert [kept.receive(), kept.receive(), kept.receive({name: "new"})] == [True, False, True]


@pytest.mark.parametrize(
    ("job", "again"),
    [
        ({"build": "true DEBUG=1"}, True),
        ({"env": {"NVCC_APPEND_FLAGS": "-G"}}, True),
        ({"env": {"USE_FAST": "1"}}, True),
        ({"env": {"PYTHONHASHSEED": "2", "DEVICE": "cuda", "BUILD_NUMBER": "7"}}, False),
        ({"env": {"PIP_INDEX_URL": "hush"}, "secrets": ["PIP_INDEX_URL"]}, False),
    ],
)
def test_which_settings_call_for_an_install(kept, job, again):
    assert [kept.receive(**job), kept.receive(**job)] == [again, False]


def test_an_installed_copy_is_never_tested_in_its_old_form(kept):
    wheel = json.dumps({"url": (kept.root / "dist/lib-1-py3-none-any.whl").as_uri()})
    # Like pip, it passes over a wheel of the version that it has.
    kept.settings["install"] = f"""{COMPILE}; from=$PWD; cd {kept.site}
        mkdir lib-1.dist-info lib || exit 0
        cp $from/lib/*.py lib; ls lib/* > lib-1.dist-info/RECORD
        echo '{wheel}' > lib-1.dist-info/direct_url.json"""
    assert kept.receive({"lib/test_util.py": "old"})
    assert not kept.receive({"tests/test_a.py": "new"})
    assert kept.receive({"lib/test_util.py": "new"})
    assert (kept.site / "lib/test_util.py").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "left"),
    [("tests/test_a.py", [".cubin", ".nbi"]), ("lib/other.py", [".cubin"]), ("kernel.cuh", [])],
)
def test_what_tests_have_compiled_goes_when_it_may_be_stale(kept, name, left, monkeypatch):
    monkeypatch.setenv("HOME", str(kept.home / "home"))
    paths = [
        kept.home / "home/.cupy/kernel_cache/0a1b.cubin",
        kept.home / "home/.cache/torch_extensions/py39_cu128/fused/lock",
        kept.root / "lib/__pycache__/jitted.add-3.py39.nbi",
    ]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.touch()
    kept.receive({name: "new"})
    assert [path.suffix for path in paths if path.exists()] == left


def test_a_changed_file_that_was_withheld_is_gone(kept):
    kept.secrets = ["hush-hush-hush"]
    assert not kept.receive({"tests/test_a.py": "KEY = 'hush-hush-hush'"})
    assert [(kept.root / name).exists() for name in FILES] == [True, True, False]
