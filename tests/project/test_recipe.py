"""What is detected from a project's files."""

import argparse

import pytest

from pytest_remotegpu.agent.setup.resources import limit_variables
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.project.metadata import nearest_project
from pytest_remotegpu.project.recipe import make_recipe
from pytest_remotegpu.providers import load_provider
from pytest_remotegpu.providers.vast.conditions import conditions_for
from pytest_remotegpu.settings import load_settings

PIP = "python -m pip install"


def package(dependencies=(), more=""):
    project = f'[project]\nname = "a"\ndependencies = {[*dependencies]}\n{more}'
    return {"pyproject.toml": project, "a.py": ""}


def with_extras(table):
    return package(more=f"optional-dependencies = {{{table}}}")


def detect(project, files, start=".", **settings):
    project.write(files)
    environ = {f"REMOTE_GPU_{name.upper().rstrip('_')}": value for name, value in settings.items()}
    provider = load_provider(load_settings(argparse.Namespace(), environ, project.path))
    found = nearest_project(project.path / start, project.path)
    recipe = make_recipe(found, project.path, provider.settings, provider)
    provider.prepare(recipe.workload)
    recipe.image, recipe.folder = provider.image, found.folder
    return recipe


GROUPS = """[dependency-groups]
base = ["x>=1"]
test = ["y", {include-group = "base"}, {include-group = "test"}]"""
CFG = "[options.extras_require]\ntest = x"


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({}, None),
        ({"pyproject.toml": "[tool.ruff]"}, None),
        (package() | {"requirements.txt": ""}, "-e ."),
        (with_extras("dev = [], Tests = []"), "-e '.[tests]'"),
        (with_extras("dev = [], docs = []"), "-e '.[dev]'"),
        (with_extras("test = [], cuda = ['torch'], rocm = ['torch']"), "-e '.[cuda,test]'"),
        (package(more=GROUPS), "-e . y 'x>=1'"),
        (package(more="[tool.poetry.group.test.dependencies]\nmock = '^5'"), "-e . 'mock>=5,<6'"),
        ({"setup.py": "setup(extras_require={'test': []})"}, "-e '.[test]'"),
        ({"setup.py": "extras = dict(dev=[])\nsetup(extras_require=extras)"}, "-e '.[dev]'"),
        ({"setup.py": "setup()", "setup.cfg": CFG}, "-e '.[test]'"),
        ({"setup.py": "setup()", "requirements.txt": ""}, "-e . -r requirements.txt"),
        (
            {"requirements.txt": "", "tests/requirements.txt": "", "requirements-dev.txt": ""},
            "-r requirements.txt -r tests/requirements.txt",
        ),
        ({"pyproject.toml": '[project]\nname = "app"\ndependencies = ["x"]'}, "x"),
        ({"pyproject.toml": '[project]\nname = "a-torch"', "a/__init__.py": ""}, "-e ."),
    ],
)
def test_the_install_command(project, files, arguments):
    assert detect(project, files).install == (f"{PIP} {arguments}" if arguments else "")


def test_extras_and_packages_add_to_it(project):
    files = with_extras("test = [], viz = [], cuda = ['x'], cpu = ['x']")
    recipe = detect(project, files, extras="Viz", with_="a>=1,<2, b[c,d]")
    assert recipe.install == f"{PIP} -e '.[cuda,test,viz]' 'a>=1,<2' 'b[c,d]'"
    assert detect(project, {}, extras="cpu").install == f"{PIP} -e '.[test,cpu]'"
    assert detect(project, {}, install="make # all", with_="a").install.endswith(f"\n) && {PIP} a")
    with pytest.raises(UsageError, match="Did you mean viz"):
        detect(project, {}, extras="vis")


@pytest.mark.parametrize(
    ("dependencies", "image", "added"),
    [
        ([], "pytorch:", ""),
        (["torch>=2", "numba"], "pytorch:", ""),
        (["torch==2.4.0"], "cuda-12.8", ""),
        (["torch>=2.12"], "cuda-13.0", ""),
        (["torchvision==0.21.0"], "cuda-12.8", ""),
        (["torch==2.2; python_version < '3.12'"], "pytorch:", ""),
        (["flax"], "cuda-12.8", " 'jax[cuda12]'"),
        (["jax", "torch"], "pytorch:", " 'jax[cuda12]'"),
        (["jax[cuda13]"], "cuda-13.0", ""),
        (["cupy-cuda12x"], "cuda-12.8", ""),
        (["warp_lang"], "cuda-12.8", ""),
        (["Numba"], "cuda-12.8", " 'numba-cuda[cu12]'"),
        (["jax; sys_platform == 'darwin'"], "pytorch:", ""),
    ],
)
def test_the_image_follows_the_framework(project, dependencies, image, added):
    recipe = detect(project, package(dependencies))
    assert image in recipe.image
    assert recipe.install == f"{PIP} -e .{added}"


def test_a_framework_in_a_requirements_file_as_windows_saves_it(project):
    (project.path / "requirements.txt").write_bytes("JAX>=0.4 # why\r\n\r\n".encode("utf-16"))
    assert detect(project, {}).install == f"{PIP} -r requirements.txt 'jax[cuda12]'"


def test_offers_suit_the_cuda_version(tmp_path):
    def capabilities(cuda, **environ):
        settings = load_settings(argparse.Namespace(), environ, tmp_path)
        found = conditions_for(settings, cuda)
        return {(each.operator, each.value) for each in found if each.field == "compute_cap"}

    assert capabilities(12.4) == {("gte", 750), ("lte", 900)}
    assert capabilities(12.8, REMOTE_GPU_CAPABILITY="7.0") == {("gte", 700)}
    with pytest.raises(UsageError, match="CUDA 13"):
        capabilities(13.0, REMOTE_GPU_CAPABILITY="7.0")


def test_an_extension_is_built_against_the_torch_that_runs_it(project):
    files = {"setup.py": "from torch.utils import cpp_extension\nsetup(setup_requires=['psutil'])"}
    first, second = detect(project, files).install.split(" && ")
    assert first == f"{PIP} psutil setuptools wheel ninja torch"
    assert second == f"{PIP} --no-build-isolation -e ."
    pinned = {"setup.py": "import torch\nsetup(install_requires=['torch==2.6.0'])"}
    assert " ninja torch==2.6.0 && " in detect(project, pinned).install


def test_a_uv_workspace(project):
    lock = 'manifest.members = ["a"]\n[[package]]\nname = "torch"\nversion = "2.11.0+cu130"'
    files = {f"libs/a/{name}": text for name, text in package(["torch"], GROUPS).items()}
    recipe = detect(project, files | {"uv.lock": lock}, start="libs/a", with_="x")
    assert (
        recipe.install == "uv sync --frozen --group=test && uv pip install --python=../../.venv x"
    )
    assert (recipe.folder, recipe.notices) == (project.path / "libs/a", [])
    assert "cuda-13" in recipe.image


def test_a_uv_lock_that_cannot_be_used(project):
    project.write({f"sub/{name}": text for name, text in package().items()})
    outside = detect(project, {"uv.lock": ""}, start="sub")
    project.git("init", "-q")
    ignored = detect(project, package() | {".gitignore": "uv.lock"})
    for recipe in (outside, ignored):
        assert recipe.install == f"{PIP} -e ."
        assert "does not honour uv.lock" in recipe.notices[0]


def test_the_top_of_a_uv_workspace(project):
    files = {"pyproject.toml": "[tool.uv.workspace]", "uv.lock": "", "requirements-test.txt": ""}
    sync, more = detect(project, files).install.split(" && ")
    assert sync == "uv sync --frozen --all-packages"
    assert more == "uv pip install --python=.venv -r requirements-test.txt"


DYNAMIC = '[tool.setuptools.dynamic]\ndependencies = {file = "base.txt"}'


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "-r base.txt"},
        {"requirements.txt": "jax==1 --hash=sha256:00\n-r base.txt"},
        {"setup.py": "setup(install_requires=open('base.txt').readlines())"},
        {"setup.py": "NEEDS = ['jax', 'x']\nsetup(install_requires=NEEDS)"},
        package(more=DYNAMIC),
        with_extras("test = ['a[jax]'], jax = ['jax'], torch = ['torch']"),
    ],
)
def test_jax_is_found_wherever_it_is_declared(project, files):
    last = detect(project, files | {"base.txt": "jax"}).install.rpartition(" && ")[2]
    assert last.endswith("'jax[cuda12]'")
    assert "--hash" not in str(files) or "-r" not in last


def test_a_poetry_application(project):
    config = """
        [build-system]
        [tool.poetry]
        package-mode = false
        dependencies = {python = ">=3.10,<3.12", torch = "~2.4", einops = "*"}
        dev-dependencies = {mock = {version = "^0.5"}}
    """
    recipe = detect(project, {"pyproject.toml": config})
    assert recipe.install == f"{PIP} 'torch>=2.4,<2.5' einops 'mock>=0.5,<0.6'"
    assert (recipe.interpreter.versions, recipe.keep_torch) == (("3.11", "3.10"), False)


def test_another_lock_file_is_named(project):
    (notice,) = detect(project, package() | {"poetry.lock": ""}).notices
    assert "does not honour poetry.lock" in notice


@pytest.mark.parametrize(
    ("requires", "pin", "setting", "versions"),
    [
        (">=3.8", None, "", ()),
        (">=3.9,<3.12", None, "", ("3.11", "3.10", "3.9")),
        ("==3.11.4", None, "", ("3.11",)),
        (">=3.10", "\ufeff# ours\r\ncpython-3.13.1\r\n", "", ("3.13",)),
        (">=3.10", "my-environment", "3.10", ("3.10",)),
    ],
)
def test_the_python_versions(project, requires, pin, setting, versions):
    files = package(more=f'requires-python = "{requires}"') | {".python-version": pin or ""}
    assert detect(project, files, python=setting).interpreter.versions == versions


def test_a_pin_that_the_project_forbids(project):
    with pytest.raises(UsageError, match="asks for Python 3.9.*set `python`"):  # noqa: RUF043
        detect(project, package(more='requires-python = ">=3.11"') | {".python-version": "3.9"})


def test_a_version_after_a_tag(project):
    project.write({"pyproject.toml": '[build-system]\nrequires = ["hatch-vcs"]'})
    project.commit()
    project.git("tag", "release/v2.1")
    sha = project.commit()
    assert detect(project, {}).variables == {
        "SETUPTOOLS_SCM_PRETEND_VERSION": f"2.2.dev1+g{sha[:7]}"
    }


@pytest.mark.parametrize(
    ("files", "jobs", "threads"),
    [
        ({"cpu.max": "750000 100000", "memory.max": str(13 << 30)}, "3", "4"),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, "2", "1"),
        ({"cpu.max": "max 100000", "memory.max": "max"}, "64", "32"),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "64", "32"),
    ],
)
def test_jobs_and_threads_follow_the_container(project, monkeypatch, files, jobs, threads):
    project.write(files)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("os.sysconf", lambda _: 1 << 20)
    variables = limit_variables(2, str(project.path))
    assert (variables["MAX_JOBS"], variables["OMP_NUM_THREADS"]) == (jobs, threads)
