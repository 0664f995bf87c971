"""What is detected from a project's files."""

import argparse

import pytest

from pytest_remotegpu.agent.setup.resources import limit_variables
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.project.metadata import nearest_project
from pytest_remotegpu.project.recipe import make_recipe
from pytest_remotegpu.providers import load_provider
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
test = ["y", {include-group = "base"}]"""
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
        (["torch==2.4.0"], "base-image:cuda-12.9", ""),
        (["torch>=2.12"], "pytorch:2.13.0-cu130", ""),
        (["torchvision==0.21.0"], "base-image:cuda-12.9", ""),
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


def test_an_extension_is_built_against_the_torch_that_runs_it(project):
    files = {"setup.py": "from torch.utils import cpp_extension\nsetup(setup_requires=['psutil'])"}
    first, second = detect(project, files).install.split(" && ")
    assert first == f"{PIP} psutil setuptools wheel ninja torch"
    assert second == f"{PIP} --no-build-isolation -e ."
    pinned = {"setup.py": "import torch\nsetup(install_requires=['torch==2.6.0'])"}
    assert " ninja torch==2.6.0 && " in detect(project, pinned).install


def test_a_group_that_includes_itself_is_refused(project):
    with pytest.raises(UsageError, match=r"group test in .* is not valid.*includes itself"):
        detect(project, package(more='[dependency-groups]\ntest = [{include-group = "test"}]'))


TOX = """
    [base]
    deps = mock
    [testenv]
    extras = viz, absent
    deps =
        pytest>=8  # why
        -r{toxinidir}/ci/needs.txt
        {[base]deps}
        py38: old
        {env:MORE:}
"""
VIZ = with_extras("viz = ['x']")


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        (VIZ | {"tox.ini": TOX}, "-e '.[viz]' -r ./ci/needs.txt 'pytest>=8' mock"),
        (VIZ | {"tox.toml": "env_run_base = {deps = ['y'], extras = ['viz']}"}, "-e '.[viz]' y"),
        (package(more="[tool.tox.env_run_base]\ndeps = ['y']"), "-e . y"),
        (package(more='[tool.tox]\nlegacy_tox_ini = "[testenv]\\ndeps=y"'), "-e . y"),
        (with_extras("test = ['x']") | {"tox.ini": TOX}, "-e '.[test]'"),
        (with_extras("dev = ['pytest']") | {"tox.ini": TOX}, "-e '.[dev]'"),
        (with_extras("dev = ['ruff']") | {"setup.cfg": "[testenv]\ndeps=y"}, "-e '.[dev]' y"),
        (with_extras("all = ['pytest', 'x'], ci = ['pytest'], docs = ['y']"), "-e '.[ci]'"),
        ({"setup.py": "setup(tests_require=['y'])"}, "-e . y"),
        (package(more="[tool.pdm.dev-dependencies]\ntest = ['y', '-e ./z']"), "-e . y"),
        (package() | {"requirements/_tests.txt": ""}, "-e . -r requirements/_tests.txt"),
        ({"requirements/base.txt": ""}, "-r requirements/base.txt"),
    ],
)
def test_other_lists_of_test_dependencies(project, files, arguments):
    assert detect(project, files).install == f"{PIP} {arguments}"


READS_IN_CODE = """
    FOLDER = os.path.join(HERE, "requirements")
    def load(folder, name="base.txt"):
        return (Path(folder) / name).read_text().splitlines()
    NEEDS = load(FOLDER)
    setup(install_requires=NEEDS, extras_require={"docs": load(FOLDER, "docs.txt")})
"""


def test_requirements_that_setup_py_reads_in_code(project):
    files = {"requirements/base.txt": "torch >=2.0, <2.7", "requirements/docs.txt": "jax"}
    recipe = detect(project, files | {"setup.py": READS_IN_CODE})
    assert recipe.frameworks_used == ["torch"]
    assert "no default image has torch<2.7,>=2.0" in recipe.workload.reason


BACKEND = """
    # Choose with -DCOMPUTE_CAPABILITY=89;90
    set(COMPUTE_BACKEND "cpu" CACHE STRING "One of cpu, cuda, hip")
"""
SCIKIT_BUILD = package(more='[build-system]\nrequires = ["scikit-build-core"]')


@pytest.mark.parametrize(
    ("cmake", "options"),
    [
        (BACKEND, "-DCOMPUTE_BACKEND=cuda -DCOMPUTE_CAPABILITY=$CUDAARCHS"),
        ('option(GGML_CUDA "Use CUDA" OFF)', "-DGGML_CUDA=ON"),
        ('option(WITH_CUDA "Use CUDA")', "-DWITH_CUDA=ON"),
        ('option(WITH_CUDA "Use CUDA" ON)\noption(DISABLE_CUDA "" OFF)', ""),
        ('set(DEVICE "cpu" CACHE STRING "cpu or dsp")', ""),
    ],
)
def test_a_cmake_project_is_built_for_cuda(project, cmake, options):
    export = f'export CMAKE_ARGS="{options} $CMAKE_ARGS" && ' if options else ""
    assert (
        detect(project, SCIKIT_BUILD | {"CMakeLists.txt": cmake}).install == f"{export}{PIP} -e ."
    )


def test_a_cmake_option_that_the_install_cannot_pass_is_named(project):
    (notice,) = detect(project, package() | {"CMakeLists.txt": BACKEND}).notices
    assert "build = 'cmake -B build -DCOMPUTE_BACKEND=cuda " in notice
    chosen = detect(project, SCIKIT_BUILD, env="CMAKE_ARGS=-DCOMPUTE_BACKEND=cpu")
    assert (chosen.install, chosen.notices) == (f"{PIP} -e .", [])


DYNAMIC = '[tool.setuptools.dynamic]\ndependencies = {file = "base.txt"}'


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "-r base.txt"},
        {"requirements.txt": "jax==1 --hash=sha256:00\n-r base.txt"},
        {"setup.py": "setup(install_requires=open('base.txt').readlines())"},
        {"setup.py": "NEEDS = ['jax', 'x']\nsetup(install_requires=NEEDS)"},
        {"setup.py": "setup()", "setup.cfg": "[options]\ninstall_requires = file: base.txt"},
        {"setup.py": "setup()", "setup.cfg": "[options.extras_require]\ntest = file: base.txt"},
        {"setup.py": "with open('base.txt') as f: x = list(f)\nsetup(install_requires=x)"},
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
    assert detect(project, {}).version_variables == {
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
    assert variables["RAYON_NUM_THREADS"] == variables["TOKIO_WORKER_THREADS"] == threads
