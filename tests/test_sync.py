"""What a kept machine does with the next run's upload: above all, when it installs again."""

import io
import json
import tarfile

import pytest

from pytest_remotegpu.agent.setup import sync

FILES = {"lib/__init__.py": "", "setup.py": "os.environ['USE_FAST']", "tests/test_a.py": ""}


class Kept:
    def __init__(self, home):
        self.home, self.root = home, home / "project"
        self.packages = home / "venv/lib64/python3.9/site-packages"
        self.job = dict.fromkeys(("project", "python", "pythons", "needs", "build"))
        self.job.update(
            home=str(home), root=str(self.root), cwd="", keep=True, source={"deleted": []}
        )
        self.job.update(install="pip install -e .", env={"PYTHONHASHSEED": "1"}, secrets=[])
        self.root.mkdir()
        (home / "bin").mkdir()
        (home / "bin/python").write_text(f'#!/bin/sh\nexec {home}/venv/bin/python "$@"\n')

    def receive(self, files=(), **job):
        """Whether the project was built anew."""
        with tarfile.open(self.home / "upload.tar.gz", "w:gz") as archive:
            for name, text in dict(files).items():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        prepared, binary = self.home / "prepared", self.root / "lib/hot.cpython-39.so"
        sync.receive({**self.job, **job}, str(prepared))
        is_new = not prepared.exists()
        assert binary.exists() != is_new
        prepared.write_text(str(self.home / "venv/bin/python"))
        binary.touch()
        return is_new

    def install_copy(self, *names):
        info = self.packages / "lib-1.dist-info"
        for name in (*names, f"{info.name}/RECORD"):
            (self.packages / name).parent.mkdir(parents=True, exist_ok=True)
            (self.packages / name).touch()
        (info / "RECORD").write_text("".join(f"{name},sha256=x,1\n" for name in names))
        url = (self.root / "dist/lib-1-py3-none-any.whl").as_uri()
        (info / "direct_url.json").write_text(json.dumps({"url": url, "archive_info": {}}))


@pytest.fixture
def kept(tmp_path):
    kept = Kept(tmp_path)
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
    kept.job["install"] = "pip install -e . && make kernels"
    kept.receive({"Makefile": "kernels:\n\tpython tools/emit.py"})
    assert [kept.receive({name: "new"}) for name in ("tools/emit.py", "other.py")] == [True, False]


@pytest.mark.parametrize("name", ["kernel.h", "compile.sh"])
def test_a_project_with_only_a_build_loses_its_old_binary(kept, name):
    kept.job.update(install="", build="sh compile.sh")
    assert [kept.receive(), kept.receive(), kept.receive({name: "new"})] == [True, False, True]


@pytest.mark.parametrize(
    ("job", "again"),
    [
        ({"build": "make DEBUG=1"}, True),
        ({"env": {"NVCC_APPEND_FLAGS": "-G"}}, True),
        ({"env": {"USE_FAST": "1"}}, True),
        ({"env": {"PYTHONHASHSEED": "2", "DEVICE": "cuda", "BUILD_NUMBER": "7"}}, False),
        ({"env": {"PIP_INDEX_URL": "hush"}, "secrets": ["PIP_INDEX_URL"]}, False),
    ],
)
def test_which_settings_call_for_an_install(kept, job, again):
    assert [kept.receive(**job), kept.receive(**job)] == [again, False]


def test_an_installed_copy_is_never_tested_in_its_old_form(kept):
    kept.install_copy("lib/__init__.py", "lib/test_util.py")
    assert not kept.receive({"tests/test_a.py": "new"})
    assert kept.receive({"src/lib/test_util.py": "new"})
    # pip passes over a wheel of the version that it has.
    assert not list(kept.packages.iterdir())


@pytest.mark.parametrize(
    ("name", "left"),
    [("tests/test_a.py", [".cubin", ".nbi"]), ("lib/other.py", [".cubin"]), ("kernel.cuh", [])],
)
def test_what_tests_have_compiled_goes_when_it_may_be_stale(kept, name, left):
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
    names = ["tests/test_a.py", "setup.py"]
    assert not kept.receive({"setup.py": FILES["setup.py"]}, source={"deleted": names})
    assert [(kept.root / name).exists() for name in names] == [False, True]
