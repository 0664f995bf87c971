"""The common shapes of projects, really installed on simulated machines."""

import re
import shutil
import subprocess
import sys
import threading
import zipfile
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness import LOGS, SCRIPTS, SSH, SSH_AND_SLOW_LOGS
from tests.simulators.vast import Image
from tests.wheels import make_wheel, repack

THIS_PYTHON = "{}.{}".format(*sys.version_info)


@pytest.fixture
def wheels(project):
    for name in ("checker", "plotter", "ninja", "jax-cuda12-plugin"):
        make_wheel(project.base / "wheels", name)
    make_wheel(project.base / "wheels", "wheel", empty=True)  # setuptools has its own copy.
    make_wheel(project.base / "wheels", "torch", "2.11")
    plugin = "jax-cuda12-plugin; extra == 'cuda12'"
    make_wheel(project.base / "wheels", "jax", extras=["cuda12"], requires=[plugin])
    return project.base / "wheels"


@pytest.fixture
def image(images, wheels, project):
    """It has torch 2.10 and uv, and its installers find only `wheels`."""
    image = Image(images, find_links=wheels)
    torch, make_container = make_wheel(project.base / "torch", "torch", "2.10.0"), image.container

    def container(*args, **options):
        made = make_container(*args, **options)
        (site,) = made.python.parents[1].glob("lib/*/site-packages")
        with zipfile.ZipFile(torch) as wheel:
            wheel.extractall(site)
        made.python.with_name("uv").symlink_to(SCRIPTS / "uv")
        made.env.update(UV_FIND_LINKS=str(wheels), UV_OFFLINE="1", UV_PYTHON_DOWNLOADS="never")
        return made

    image.container = container
    return image


@pytest.fixture
def pytest_wheels(images, wheels):
    repack(Image(images, packages=["pytest"]).site_packages, wheels)


def pyproject(more=""):
    return {"pyproject.toml": f'[project]\nname = "library"\nversion = "1"\n{more}'}


def assert_green(result, passed=1):
    assert (result.code, result.totals) == (0, {"passed": passed}), result


@SSH_AND_SLOW_LOGS
def test_a_src_layout_with_extras(project, sim, link):
    extras = 'optional-dependencies = {test = ["checker"], viz = ["plotter"], dev = ["absent"]}'
    settings = '[tool.remotegpu]\nextras = ["viz"]\nwith = ["ninja"]'
    project.write(
        pyproject(f'dependencies = ["torch"]\n{extras}\n{settings}'),
        **{
            "src/library/__init__": "",
            "tests/test_a": "import checker, library, ninja, plotter, torch\n"
            "def test_a(): assert torch.version == '2.10.0'",
        },
    )
    project.push()
    result = project.pytest(*link)
    assert_green(result)
    assert "install (detected): python -m pip install -e '.[test,viz]' ninja" in result.output
    assert re.search(r"Python 3\.[\d.]+, torch 2.10.0, driver [\d.]+, CUDA 12.8\n", result.output)


def test_a_dependency_cannot_replace_the_images_torch(project, sim, wheels):
    make_wheel(wheels, "greedy", requires=["torch>=2.11"])
    project.write({"requirements.txt": "greedy"}, test_a="def test_a(): pass")
    result = project.pytest(*SSH)
    assert (result.code, "torch==2.10.0" in result.output) == (3, True), result
    assert "name its version in `with`" in result.output


def test_a_project_that_needs_a_newer_torch_gets_it(project, sim, wheels):
    make_wheel(wheels, "torch", "2.30")
    project.write({"requirements.txt": "torch>=2.30"})
    project.write(test_a="import torch\ndef test_a(): assert torch.version == '2.30'")
    assert_green(project.pytest(*SSH))
    assert sim.calls("search")[0].body["cuda_max_good"] == {"gte": 13.0}


def test_a_build_finds_the_headers_that_the_install_has_brought(project, sim, wheels):
    with zipfile.ZipFile(make_wheel(wheels, "nvidia-cusparse"), "a") as wheel:
        wheel.writestr("nvidia/cusparse/include/cusparse.h", "#define FROM_THE_WHEEL 0")
    source = "#include <cusparse.h>\nint main(void) { return FROM_THE_WHEEL; }"
    project.write({"requirements.txt": "nvidia-cusparse", "a.c": source})
    project.write(test_a="import os\ndef test_a(): assert os.system('./a.out && cc a.c') == 0")
    slim_toolkit = f"--remote-gpu-env=CUDA_HOME={project.base}"
    assert_green(project.pytest(*SSH, "--remote-gpu-build=cc a.c", slim_toolkit))


def test_jax_gets_its_cuda_build(project, sim):
    project.write({"requirements.txt": "jax"}, test_a="def test_a(): import jax_cuda12_plugin")
    assert_green(project.pytest(*SSH))
    assert "base-image:cuda-12" in sim.instances[0].request["image"]


def test_a_c_extension_that_builds_against_torch(project, sim):
    source = """
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "kernel", BUILT_WITH, -1};
        PyMODINIT_FUNC PyInit_kernel(void) { return PyModule_Create(&module); }
    """
    project.write(
        {"kernel.c": source},
        setup="""
        import os, setuptools
        import torch  # A real one uses torch.utils.cpp_extension.
        facts = [torch.version, os.environ["TORCH_CUDA_ARCH_LIST"], os.environ["MAX_JOBS"]]
        macros = [("BUILT_WITH", '"%s"' % " ".join(facts))]
        extension = setuptools.Extension("kernel", ["kernel.c"], define_macros=macros)
        setuptools.setup(name="kernel", ext_modules=[extension])
        """,
        test_a="import kernel\ndef test_a(): assert kernel.__doc__.startswith('2.10.0 8.6 ')",
    )
    result = project.pytest(*SSH, "--remote-gpu-type=RTX 3090")
    assert_green(result)
    assert "--no-build-isolation" in result.output


def test_build_runs_once_before_any_test_process(project, sim):
    check = "assert open('built').read() == 'once\\n'\n"
    project.write(conftest=check, test_a="def test_a(): pass", test_b="def test_b(): pass")
    assert_green(project.pytest(*SSH, "--remote-gpu-build=echo once >> built"), passed=2)
    result = project.pytest(*SSH, "--remote-gpu-build=false")
    assert (result.code, "Mend `build`" in result.output, len(sim.instances)) == (3, True, 2)


@pytest.mark.parametrize(("cwd", "args"), [("libs/a", []), (".", ["libs/a/tests"])])
def test_a_package_in_a_monorepo(project, sim, cwd, args):
    project.write(
        {"shared/data": "", "pytest.ini": "[pytest]", "libs/b/setup.py": "raise SystemExit(1)"}
        | {"libs/a/pyproject.toml": pyproject()["pyproject.toml"], "libs/a/src/library.py": ""},
        **{"libs/a/tests/test_a": "import library\ndef test_a(pytestconfig):\n"
           " assert (pytestconfig.rootpath / 'shared/data').exists()"},
    )  # fmt: skip
    project.commit()
    assert_green(project.pytest(*SSH, *args, cwd=cwd))


@pytest.fixture
def uv_lock(project, wheels, pytest_wheels):
    """Locks the project against `wheels`."""

    def lock():
        project.write({"uv.toml": f'no-index = true\nfind-links = ["{wheels}"]'})
        command = [SCRIPTS / "uv", "lock", "-q", "--offline", "--python", sys.executable]
        subprocess.run(command, cwd=project.path, env=project.environment, check=True)
        locked = (project.path / "uv.lock").read_text()
        # Locally its paths are relative to this checkout.
        (project.path / "uv.lock").write_text(locked.replace('"../wheels"', f'"{wheels}"'))

    return lock


def test_a_uv_lock_with_a_source_that_is_out_of_date(project, sim, wheels, uv_lock):
    make_wheel(project.path / "vendor", "private")
    make_wheel(wheels, "six", "1.15")
    rest = '[tool.uv.sources]\nprivate = {path = "vendor/private-1.0-py3-none-any.whl"}'
    rest += '\n[dependency-groups]\ntest = ["checker"]'
    config = 'requires-python = ">=3.10"\ndependencies = ["private", "six{}"]\n{}'
    project.write(
        pyproject(config.format("", rest)),
        test_a="""
        import checker, plotter, private, six, sys
        def test_a():
            assert (checker.version, six.version, sys.prefix[-6:]) == ("1.0", "1.17", "/.venv")
        """,
    )
    uv_lock()
    make_wheel(wheels, "checker", "2.0")
    make_wheel(wheels, "six", "1.17")
    project.write(pyproject(config.format(">=1.17", rest)))
    result = project.pytest(*SSH, "--remote-gpu-with=plotter", "--remote-gpu-python=python3")
    assert_green(result)
    assert result.output.index("uv.lock is out of date") < result.output.index("remote-gpu: m0")


def test_a_virtual_workspace_with_groups_that_conflict(project, sim, uv_lock):
    member = """
        project = {name = "a", version = "1", requires-python = ">=3.10"}
        dependency-groups = {cpu = ["ninja"], cuda = ["plotter"], test = ["checker"]}
        [tool.uv]
        default-groups = ["cpu"]
        conflicts = [[{group = "cpu"}, {group = "cuda"}]]
    """
    project.write(
        {
            "pyproject.toml": 'tool.uv.workspace.members = ["libs/*"]',
            "libs/a/pyproject.toml": member,
        },
        test_a="""
        import checker, importlib.util, plotter
        def test_a(): assert not importlib.util.find_spec("ninja")
        """,
    )
    uv_lock()
    assert_green(project.pytest(*SSH))


@pytest.mark.slow
@pytest.mark.parametrize("locked", [True, False])
def test_a_cpu_torch_is_swapped_as_the_refusal_says(project, sim, wheels, uv_lock, locked):
    wheel = make_wheel(project.path / "vendor", "torch", "2.11+cpu").relative_to(project.path)
    project.write(test_a="import torch\ndef test_a(): assert torch.version == '2.11'")
    if locked:
        source = f'[tool.uv.sources]\ntorch = {{path = "{wheel}"}}'
        project.write(pyproject(f'requires-python = ">=3.10"\ndependencies = ["torch"]\n{source}'))
        uv_lock()
    else:
        project.write({"requirements.txt": "--find-links vendor\ntorch==2.11+cpu"})
    refused = project.pytest(*SSH)
    assert (refused.code, sim.instances) == (4, []), refused
    (remedy,) = re.findall(r'with = \["(.*)"\]', refused.output)
    assert_green(project.pytest(*SSH, f"--remote-gpu-with={remedy}"))


@pytest.mark.parametrize("link", [pytest.param(LOGS, marks=pytest.mark.slow), SSH])
def test_the_build_and_the_tests_can_ask_git(project, sim, link):
    ask = "import subprocess\ngit = lambda *a: subprocess.check_output(['git', *a], text=True)\n"
    project.write(
        setup=f"{ask}import setuptools\nversion = git('describe', '--tags').split('-')[:2]\n"
        "setuptools.setup(name='library', version='.post'.join(version), py_modules=[])",
        test_a=f"{ask}import importlib.metadata as m, os\ndef test_a():\n"
        " assert m.version('library') == '1.2.post1'\n"
        " assert git('rev-parse', 'HEAD').strip() == os.environ['COMMIT']",
    )
    project.commit()
    project.git("tag", "v1.2")
    assert_green(project.pytest(*link, f"--remote-gpu-env=COMMIT={project.push()}"))


@pytest.mark.usefixtures("pytest_wheels")
def test_tests_run_in_the_environment_that_install_made(project, sim):
    project.write(test_a="import sys\ndef test_a(): assert sys.prefix.endswith('/.venv')")
    assert_green(project.pytest(*SSH, "--remote-gpu-install=python -m venv --without-pip .venv"))


@pytest.mark.slow
@pytest.mark.usefixtures("pytest_wheels")
def test_another_python_is_found_for_a_pinned_version(project, sim):
    """This Python, under another version's name, is not the image's own environment."""
    tools = project.base / "tools"
    tools.mkdir()
    (tools / "python3.19").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (tools / "python3.19").chmod(0o755)
    project.write(
        {".python-version": "3.19"},
        test_a="import sys\ndef test_a(): assert sys.prefix.endswith('/remotegpu/venv')",
    )
    path = f"--remote-gpu-env=PATH={tools}:{SCRIPTS}:/usr/bin:/bin"
    assert_green(project.pytest(*SSH, path))
    shutil.rmtree(tools)
    result = project.pytest(*SSH, path)
    assert (result.code, "Set `python`" in result.output) == (3, True), result
    project.write(test_a="def test_a(): import torch")
    assert_green(project.pytest(*SSH, f"--remote-gpu-python={THIS_PYTHON}"))


def test_a_secret_opens_a_private_index(project, sim):
    class Index(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers.get("Authorization") == f"Basic {b64encode(b'me:s3cr3t').decode()}":
                return super().do_GET()
            return self.send_error(403)

    make_wheel(project.base / "index/private", "private")
    project.write({"requirements.txt": "private"}, test_a="def test_a(): import private")
    handler = partial(Index, directory=project.base / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = {"PIP_INDEX_URL": f"http://me:s3cr3t@127.0.0.1:{server.server_port}/"}
        args = ("--remote-gpu-secret=PIP_INDEX_URL", "--remote-gpu-env=PIP_NO_INDEX=0")
        result = project.pytest(*SSH, *args, env=url)
        server.shutdown()
    assert_green(result)
    assert "s3cr3t" not in result.output


def test_a_missing_module_is_reported_once(project, sim):
    project.write({f"test_{n}.py": "import sklearn.svm" for n in range(4)})
    project.write(pyproject('optional-dependencies.viz = ["plotter"]'), test_p="import plotter")
    result = project.pytest(*SSH)
    assert (result.code, len(result.cases)) == (2, 5), result
    assert result.output.count("No module named 'sklearn'") == 1
    for words in ("sklearn (4 errors)", 'with = ["scikit-learn"]', 'extras = ["viz"]', "5 errors"):
        assert words in result.output


def test_a_conftest_that_lacks_the_projects_own_module(project, sim):
    project.write({"src/mine.py": "", "tests/conftest.py": "import mine"})
    result = project.pytest(*SSH)
    assert (result.code, 'pythonpath = ["src"]' in result.output) == (4, True), result


def test_an_ignored_test_folder_is_refused_until_it_is_included(project, sim):
    project.write({".gitignore": "private/\n*.pyc", "tests/test_a.py": "def test_a(): pass"})
    project.write({"tests/private/test_b.py": "def test_b(): assert 0"})
    project.push()
    for link in (LOGS, SSH):
        refused = project.pytest(*link)
        assert (refused.code, sim.instances) == (4, []), refused
        assert 'include = ["tests/private/"]' in refused.output
    result = project.pytest(*SSH, "--remote-gpu-include=tests/private/")
    assert (result.code, result.totals) == (1, {"passed": 1, "failed": 1}), result


def test_every_miss_names_its_remedy_once(project, sim):
    project.write(
        {".gitignore": "*.pt\n*.pyc\n_version.py", "model.pt": "", "library/_version.py": ""}
        | {"tox.ini": "[testenv]\nset_env = OF_TOX = 1", "../elsewhere/helper.py": ""}
        | {"library/__init__.py": "import os\nneed = os.environ.__getitem__\nFILE = 'model.pt'"},
        test_a="""
        import library, pytest
        @pytest.mark.parametrize("name", ["MY_BACKEND", "MY_TOKEN", "OF_TOX", "MY_BACKEND"])
        def test_variable(name): library.need(name)
        def test_file(): open(library.FILE)
        def test_generated(): import library._version
        def test_helper(): import helper
        def test_installed_here(): import yaml
        def test_skip(): pytest.skip("Set RUN_SLOW to run it")
        def test_disk(): open("/dev/full", "wb", 0).write(b"x")
        def test_jit(): raise RuntimeError("k.cu:1:10: fatal error: cublas_v2.h: No such file")
        """,
    )
    here = dict.fromkeys(("MY_BACKEND", "MY_TOKEN", "RUN_SLOW"), "hidden-value")
    result = project.pytest(*SSH, env=here | {"PYTHONPATH": str(project.base / "elsewhere")})
    advice = result.output.partition("missing on the machines")[2].partition("\n=")[0]
    for words in (
        'env = ["MY_BACKEND", "RUN_SLOW"]',
        'secret = ["MY_TOKEN"]',
        'env = ["OF_TOX=1"]',
        'include = ["model.pt"]',
        'include = ["library/_version.py"]',
        "elsewhere/helper.py, which is not from a package index",
        'Add to [tool.remotegpu]: with = ["pyyaml"]',
        "Raise `disk`",
        "whole toolkit",
    ):
        assert advice.count(words) == 1, result.output
    assert "hidden-value" not in result.output


def test_a_dry_run_explains_its_choices_and_names_gaps(project, sim):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1\n"
    project.write(
        pyproject('dependencies = ["jax"]\n[tool.remotegpu]\nexclude = ["docs"]')
        | {"library.py": "", ".python-version": "3.11", "weights.pt": pointer}
        | {"docs/test_excluded.py": ""}
    )
    sha = project.commit()
    project.git("update-index", "--add", "--cacheinfo", f"160000,{sha},cutlass")
    (project.path / "cutlass").mkdir()
    (project.path / "elsewhere").symlink_to(project.base / "home")
    output = project.pytest("--remote-gpu", "--remote-gpu-dry-run").output
    for words in (
        "from: the project uses jax",
        "python: 3.11 (.python-version)",
        "install: python -m pip install -e . 'jax[cuda12]'\n  from: detected: pyproject.toml",
        "from: git's top level, exclude under [tool.remotegpu] in",
        "Empty submodules: cutlass",
        "Git LFS pointers, not content: weights.pt",
        "will not run: docs/test_excluded.py",
        "lead out of `root`, to nothing: elsewhere",
    ):
        assert words in output


def test_a_run_warns_before_renting_as_the_dry_run_does(project, sim):
    project.write(
        pyproject()
        | {".gitignore": "uv.lock", "uv.lock": "", ".env": ""}
        | {"CMakeLists.txt": 'option(WITH_CUDA "Use CUDA" OFF)'},
        test_a="import os\ndef test_a(): assert os.environ['MY_DEVICE']",
    )
    (project.path / "build.sh").write_bytes(b"true\r\n")
    project.commit()
    sim.inject("loose_search", variant="no_offers", times=None)
    for option in ("--remote-gpu-dry-run", "-q"):
        output = project.pytest(*SSH, option, env={"MY_DEVICE": "cuda"}).output
        for words in (
            "uv.lock is ignored by git",
            "look like credentials: .env",
            "-DWITH_CUDA=ON. Pass that",
            'env = ["MY_DEVICE"]',
            "can't run them: build.sh",
        ):
            assert output.count(words) == 1, output
    assert not sim.instances


def test_a_committed_config_is_harmless_without_the_plugin(project):
    config = "[tool.pytest.ini_options]\n[tool.remotegpu]\nbudget = 1\nprofiles.ci.shards = 2"
    project.write({"pyproject.toml": config}, test_a="def test_a(): pass")
    assert project.spawn("pytest", "--strict-config", "-W", "error").finish().code == 0


def test_the_example(project):
    examples = __file__.rpartition("/tests/")[0] + "/examples"
    shutil.copytree(examples, project.path, dirs_exist_ok=True)
    result = project.local("--remote-gpu-shards=2", "--ignore=tests/test_attention.py")
    assert_green(result, passed=9)


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_uv_installs_unless_pip_has_been_told_where_to_look(project, sim, installer):
    project.write(
        {"requirements.txt": "checker"},
        test_it=f"""
        from importlib import metadata
        def test_it():
            assert metadata.distribution("checker").read_text("INSTALLER").strip() == {installer!r}
        """,
    )
    untold = ["--remote-gpu-env=PIP_FIND_LINKS=", "--remote-gpu-env=PIP_NO_INDEX="]
    assert_green(project.pytest(*SSH, *(untold if installer == "uv" else [])))
