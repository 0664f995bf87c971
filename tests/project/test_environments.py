"""Projects whose environment a tool owns. uv's locks are real; the other formats are excerpts."""

import subprocess
import sys

import pytest

from pytest_remotegpu.errors import UsageError
from tests.harness import SCRIPTS
from tests.project.test_recipe import PIP, detect, package
from tests.wheels import make_wheel

VENV = "uv venv -q --allow-existing .venv && . .venv/bin/activate"
UV_PIP = "uv pip install --python=.venv"


def application(dependencies=(), more="", name="a"):
    head = f'[project]\nname = "{name}"\nversion = "1"\nrequires-python = ">=3.10"'
    return f"{head}\ndependencies = {[*dependencies]}\n{more}"


@pytest.fixture
def uv_lock(project):
    """Writes the files, and locks them against indexes in folders: `cpu`, `cu128` and `cu130`."""
    wheels = project.base / "wheels"
    for name, version in (("six", "1.15.0"), ("checker", "1.0"), ("nvidia-cuda-runtime", "13.1")):
        make_wheel(wheels, name, version)
    make_wheel(wheels, "torch", "2.12.0", requires=["nvidia-cuda-runtime"])
    (project.base / "empty").mkdir()
    for build in ("cpu", "cu128", "cu130"):
        make_wheel(project.base / build, "torch", f"2.9.1+{build}")

    def lock(files, cwd="."):
        project.write(
            {name: text.replace("BASE", str(project.base)) for name, text in files.items()}
        )
        command = [SCRIPTS / "uv", "lock", "-q", "--offline", "--python", sys.executable]
        command += ["--default-index", project.base / "empty", "--find-links", wheels]
        subprocess.run(command, cwd=project.path / cwd, env=project.environment, check=True)

    return lock


def indexes(**folders):
    entry = '[[tool.uv.index]]\nname = "{}"\nurl = "BASE/{}"\nformat = "flat"\nexplicit = true\n'
    return "".join(entry.format(*each) for each in folders.items())


def test_a_lock_that_is_out_of_date_is_named_and_updated(project, uv_lock):
    uv_lock({"pyproject.toml": application(["six"])})
    assert detect(project, {}).notices == []
    recipe = detect(project, {"pyproject.toml": application(["six>=1.17", "new"])})
    assert recipe.install == "uv sync"
    assert "needs six>=1.17 (locked: 1.15.0), new (locked: nothing)." in recipe.notices[0]


def test_a_lock_never_gets_the_pytorch_image(project, uv_lock):
    uv_lock({"pyproject.toml": application(["six"])})
    assert "base-image" in detect(project, {}).image
    uv_lock({"pyproject.toml": application(["torch"])})
    assert detect(project, {}).workload.cuda == 13
    assert detect(project, {}, install="uv sync --all-extras").workload.cuda == 13
    assert detect(project, {}, install="pip install -e .").workload.wants_torch


BACKENDS = f"""
[project.optional-dependencies]
laptop = ["torch"]
newest = ["torch"]
server = ["torch"]
[tool.uv]
conflicts = [[{{extra = "laptop"}}, {{extra = "newest"}}, {{extra = "server"}}]]
[tool.uv.sources]
torch = [
    {{index = "one", extra = "laptop"}},
    {{index = "two", extra = "newest"}},
    {{index = "three", extra = "server"}},
]
{indexes(one="cpu", two="cu130", three="cu128")}"""


def test_the_backend_is_known_by_its_index_whatever_its_name(project, uv_lock):
    uv_lock({"pyproject.toml": application(more=BACKENDS)})
    for extras, chosen, cuda in (("", "server", 12.8), ("newest", "newest", 13.0)):
        recipe = detect(project, {}, extras=extras)
        assert (recipe.install, recipe.workload.cuda) == (f"uv sync --extra={chosen}", cuda)
    with pytest.raises(UsageError, match="CPU-only"):
        detect(project, {}, extras="laptop")


@pytest.mark.parametrize(
    ("groups", "defaults", "conflict", "arguments"),
    [
        ("cpu = []\ncuda = []", ["cpu"], ["cpu", "cuda"], "--group=cuda --no-group=cpu"),
        ("cpu = []\nfast = []", ["cpu"], ["cpu", "fast"], "--group=fast --no-group=cpu"),
        ("a = ['x-cpu']\nb = ['y-cu12']\nc = []", [], ["a", "b", "c"], "--group=b"),
        ("cu118 = []\ncu126 = []\nrocm = []", [], ["cu118", "cu126", "rocm"], "--group=cu126"),
        ("old = []\nnew = []", ["new"], ["old", "new"], ""),
        ("test = []\nlint = []", "all", ["test", "lint"], "--group=test --no-group=lint"),
        (
            "cpu = []\ngpu = []\ntest = []\ndev = [{include-group = 'cpu'}]",
            ["dev"],
            ["cpu", "gpu"],
            "--group=gpu --group=test --no-group=dev",
        ),
    ],
)
def test_groups_that_conflict(project, groups, defaults, conflict, arguments):
    parts = ", ".join(f"{{group = '{name}'}}" for name in conflict)
    uv = f"[tool.uv]\ndefault-groups = {defaults!r}\nconflicts = [[{parts}]]"
    files = {"pyproject.toml": application(more=f"[dependency-groups]\n{groups}\n{uv}")}
    assert detect(project, files | {"uv.lock": ""}).install == f"uv sync {arguments}".strip()


WORKSPACE = {
    "pyproject.toml": '[tool.uv.workspace]\nmembers = ["libs/*"]',
    "libs/a/pyproject.toml": application(["torch"], '[dependency-groups]\ntest = ["checker"]'),
    "libs/b/pyproject.toml": application(name="b"),
}


def test_a_workspace_from_its_root_and_from_a_member(project, uv_lock):
    uv_lock(WORKSPACE)
    top = detect(project, {})
    assert (top.install, top.workload.cuda) == ("uv sync --group=test --all-packages", 13)
    assert "3.9" not in top.interpreter.versions
    member = detect(project, {}, start="libs/a", with_="x")
    assert member.install == "uv sync --group=test && uv pip install --python=../../.venv x"
    assert detect(project, {}, start="libs/b").workload.cuda is None


def test_uv_installs_what_has_a_source_even_without_a_lock(project):
    assert detect(project, WORKSPACE, start="libs/b").install == "uv sync"
    sources = "[tool.uv.sources]\n{} = {{index = 'mine'}}"
    assert detect(project, package(["x"], sources.format("x"))).install == "uv sync"
    assert detect(project, package(["torch"], sources.format("torch"))).install == f"{PIP} -e ."


def test_a_lock_that_the_machines_do_not_get(project):
    project.write({f"sub/{name}": text for name, text in package().items()})
    (notice,) = detect(project, {"uv.lock": ""}, start="sub").notices
    assert "uv.lock does not cover this project" in notice
    project.git("init", "-q")
    ignored = detect(project, package() | {".gitignore": "uv.lock"})
    assert (ignored.install, "`include`" in ignored.notices[0]) == (f"{PIP} -e .", True)
    assert detect(project, {}, include="*.lock").install == "uv sync"


def test_a_path_dependency_outside_the_root(project, uv_lock):
    sources = '[tool.uv.sources]\nb = {path = "../b"}'
    files = {"../b/pyproject.toml": application(name="b")}
    uv_lock(files | {"pyproject.toml": application(["b"], sources)})
    with pytest.raises(UsageError, match=f"needs {project.base}/b,.* `root` to {project.base},"):
        detect(project, {})
    uv_lock({"pyproject.toml": application(more=f'optional-dependencies.x = ["b"]\n{sources}')})
    assert detect(project, {}).install == "uv sync --frozen"


@pytest.mark.parametrize(
    "line",
    ["-e ../b", "../b[x]", "-r ../b", "-c ../b", "--find-links=../b", "b @ file:../b", "-e .."],
)
def test_a_path_outside_the_root_in_a_nested_requirements_file(project, line):
    with pytest.raises(UsageError, match="Set `root` to"):
        detect(project, {"requirements.txt": "-r more.txt", "more.txt": f"x\n{line}"})


def test_a_path_that_git_ignores(project):
    project.git("init", "-q")
    files = {
        "requirements.txt": "-e .\n./vendor/b\n/opt/b",
        ".gitignore": "vendor",
        "vendor/b/x": "",
    }
    with pytest.raises(UsageError, match=r'include = \["vendor/b"\]'):
        detect(project, files)
    (notice,) = detect(project, {}, include="vendor/b").notices
    assert "reads /opt/b" in notice


def test_a_lock_with_cpu_torch_is_refused_until_it_is_swapped(project, uv_lock):
    sources = "[tool.uv.sources]\ntorch = {{index = 'one', marker = \"sys_platform {} 'linux'\"}}\n"
    uv_lock({"pyproject.toml": application(["torch"], sources.format("==") + indexes(one="cpu"))})
    with pytest.raises(UsageError, match=r'uv.lock would .* with = \["torch==2.9.1"\]'):
        detect(project, {})
    assert detect(project, {}, check="").install == "uv sync"
    swapped = detect(project, {}, with_="torch==2.9.1").install
    assert swapped.startswith("uv sync --no-install-package=torch && ")
    extension = detect(project, {"setup.py": "import torch"}, with_="torch==2.9.1").install
    assert extension.startswith("uv sync && ")
    (project.path / "setup.py").unlink()
    assert swapped.endswith("--no-sources --python=.venv --reinstall-package=torch torch==2.9.1")
    uv_lock({"pyproject.toml": application(["torch"], sources.format("!=") + indexes(one="cpu"))})
    assert detect(project, {}).install == "uv sync"


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ("torch==2.9.1+cpu", True),
        ("torch==2.9.1+cpu --hash=sha256:00", True),
        ("--index-url https://example.invalid/whl/cpu\ntorch==2.4.0", True),
        ("--index-url https://example.invalid/whl/cpu\ntorch>=2", False),
        ("-c pins.txt\ntorch", True),
        ("-c pins.txt\nsix", False),
        ("torch==2.9.1+cpu; sys_platform == 'win32'", False),
    ],
)
def test_cpu_torch_in_the_requirements(project, text, is_refused):
    project.write({"requirements.txt": text, "pins.txt": "torch==2.9.1+cpu"})
    if is_refused:
        with pytest.raises(UsageError, match=r'CPU-only .* with = \["torch==2\.\d\.\d"\]'):
            detect(project, {})
    recipe = detect(project, {}, with_="torch==2.9.1" if is_refused else "")
    assert recipe.install.endswith(f"uninstall -y torch && {PIP} torch==2.9.1") == is_refused
    assert recipe.keep_torch != is_refused


TESTED = package(["x>=1"], "optional-dependencies.gpu = ['y']\n[dependency-groups]\ntest = ['z']")
LOCKED = "".join(f'[[package]]\nname = "{name}"\nversion = "1.0"\n' for name in "xyz")


@pytest.mark.parametrize(
    ("files", "command", "tool"),
    [
        ({"poetry.lock": LOCKED}, "poetry install --extras=gpu --with=test", "poetry"),
        (
            {"pdm.lock": f'metadata.groups = ["default", "test"]\n{LOCKED}'},
            f"pdm install --group=test && {UV_PIP} y",
            "pdm",
        ),
        (
            {"pylock.toml": 'extras = ["gpu"]\n' + LOCKED.replace("package", "packages")},
            f"{UV_PIP} -r pylock.toml --extra=gpu && {UV_PIP} -e '.[gpu]' z",
            "",
        ),
        (
            {"Pipfile": "", "Pipfile.lock": '{"default": {"x": {"version": "==1.0"}}}'},
            f"pipenv verify && pipenv sync --dev && {UV_PIP} -e '.[gpu]' z",
            "pipenv",
        ),
    ],
)
def test_other_lock_files_are_installed_by_their_tools(project, files, command, tool):
    recipe = detect(project, TESTED | files)
    assert (recipe.install, recipe.notices) == (f"{VENV} && {command}", [])
    assert f"command -v {tool} " in recipe.tools if tool else not recipe.tools
    assert not recipe.workload.wants_torch


@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"pdm.lock": f'metadata.groups = ["default"]\n{LOCKED}'}, "Run `pdm lock`."),
        ({"pylock.toml": LOCKED.replace("package", "packages")}, "Export it again."),
    ],
)
def test_other_locks_that_are_out_of_date_are_named(project, files, remedy):
    (notice,) = detect(project, package(["x>=2"]) | files).notices
    assert notice.endswith(f"x>=2 (locked: 1.0). The machines install what it needs. {remedy}")


def test_poetrys_lock_is_refused_if_poetry_would_refuse_it(project):
    with pytest.raises(UsageError, match=r"x>=1 \(locked: 0.9\). Run `poetry lock`"):
        detect(project, TESTED | {"poetry.lock": LOCKED.replace("1.0", "0.9")})


@pytest.mark.parametrize(
    ("entry", "argument"),
    [
        ("path = 'libs/b'", "./libs/b"),
        ("git = 'https://x/b', tag = 'v1'", "'b @ git+https://x/b@v1'"),
        ("git = 'https://x/b', subdirectory = 'c'", "'b @ git+https://x/b#subdirectory=c'"),
        ("url = 'https://x/b.zip'", "'b @ https://x/b.zip'"),
    ],
)
def test_a_poetry_dependency_keeps_its_origin_without_a_lock(project, entry, argument):
    files = package(more=f"[tool.poetry.group.test.dependencies]\nb = {{{entry}}}")
    assert detect(project, files).install == f"{PIP} -e . {argument}"


def test_what_pip_cannot_do_for_poetry_is_said(project):
    (notice,) = detect(project, package(more="[[tool.poetry.source]]\nname = 'mine'")).notices
    assert "Run `poetry lock`" in notice
    with pytest.raises(UsageError, match="Set `root` to"):
        detect(project, package(more="[tool.poetry.dependencies]\nb = {path = '../b'}"))


def test_a_tool_is_fetched_unless_the_users_command_installs_it(project):
    assert "install -q poetry" in detect(project, {}, install="cd a && X=1 poetry install").tools
    assert not detect(project, {}, install="pip install poetry && poetry install").tools


CONDA = """
channels:
  - pytorch
dependencies:
  - conda-forge::cupy=13
  - cuda-version=13.0
"""
CREATE = "micromamba create --yes --prefix=./.venv -f environment.yml"


def test_an_environment_yml_counts_if_it_has_what_pips_files_lack(project):
    recipe = detect(project, {"environment.yml": CONDA})
    assert (recipe.install, recipe.frameworks_used, recipe.workload.cuda) == (CREATE, ["cupy"], 13)
    recipe = detect(project, package(["cupy"]))
    assert recipe.install == f"{PIP} -e ."
    assert "environment.yml is not used" in recipe.notices[0]
    recipe = detect(project, {"environment.yml": CONDA + "  - pytest"})
    assert recipe.install == f"{CREATE} && {recipe.activate} && {UV_PIP} -e ."
    with pytest.raises(UsageError, match="CPU-only"):
        detect(project, {"environment.yml": CONDA + "  - pytest\n  - cpuonly\n  - pytorch=2.4"})


@pytest.mark.parametrize(
    ("dependencies", "refusal"),
    [
        ("\n- pip:\n  - -e ../b  # why", "Set `root` to"),
        ("\n  - pip:\n    - '-r ../needs.txt'", "Set `root` to"),
        (" [pytest, {pip: [../b]}]", "Set `root` to"),
        ("\n- pip:\n  - torch==2.4.0+cpu", "CPU-only"),
        ("\n- pytorch=2.4.*=cpu_mkl*", "CPU-only"),
        ("\n- pytorch=*=*cpu*", "CPU-only"),
        (" [\n  pytorch,\n  'cpuonly'\n]", "CPU-only"),
    ],
)
def test_an_environment_yml_is_checked_before_renting(project, dependencies, refusal):
    with pytest.raises(UsageError, match=refusal):
        detect(project, {"environment.yml": f"dependencies:{dependencies}\nname: a"})


def test_an_environment_yml_with_paths_that_are_sent(project):
    pip = "  - pip:\n    - -e .\n    - -r needs.txt\n    - -r https://example.invalid/a.txt\n"
    recipe = detect(project, {"environment.yml": f"{CONDA}{pip}# - cpuonly", "needs.txt": ""})
    assert (recipe.install, recipe.notices) == (CREATE, [])


CONDA_LOCK = """
package:
- name: pytorch
  url: https://example.invalid/linux-64/pytorch-2.9.1-cuda129_mkl_300.conda
  category: main
- name: pytorch
  url: https://example.invalid/osx-arm64/pytorch-2.9.1-cpu_generic_100.conda
  category: main
- name: checker
  url: https://example.invalid/noarch/checker-1.0-py_0.conda
  category: {}
"""


@pytest.mark.parametrize(
    ("category", "arguments"),
    [("docs", ""), ("dev", " --category main dev"), ("test", " --category main test")],
)
def test_a_conda_lock_is_installed_with_its_test_dependencies(project, category, arguments):
    recipe = detect(project, {"conda-lock.yml": CONDA_LOCK.format(category)})
    assert recipe.install == CREATE.replace("environment", "conda-lock") + arguments
    assert recipe.frameworks_used == ["torch"]
    with pytest.raises(UsageError, match="CPU-only"):
        detect(project, {"conda-lock.yml": CONDA_LOCK.replace("cuda129", "cpu")})


PIXI = """
[workspace]
platforms = ["linux-64", "osx-arm64"]
[feature.checks.dependencies]
pytest = "*"
[feature.card.system-requirements]
cuda = "12"
[feature.mac]
platforms = ["osx-arm64"]
[environments]
laptop = ["checks"]
mac-gpu = ["checks", "mac"]
full = {features = ["checks", "card"]}
train = ["card"]
"""
PIXI_LOCK = """
environments:
  full:
    packages:
      linux-64:
      - conda: https://example.invalid/linux-64/cuda-version-12.9-h4f385c5_3.conda
      - conda: https://example.invalid/linux-64/pytorch-2.9.1-cuda129_mkl_300.conda
  laptop:
    packages:
      linux-64:
      - conda: https://example.invalid/linux-64/pytorch-2.9.1-cpu_mkl_100.conda
"""


def test_the_pixi_environment_with_pytest_and_cuda(project):
    recipe = detect(project, {"pixi.toml": PIXI, "pixi.lock": PIXI_LOCK})
    assert (recipe.install, recipe.workload.cuda) == ("pixi install --environment=full", 12)
    assert (recipe.environment.folder, recipe.frameworks_used) == (".pixi/envs/full", ["torch"])
    assert detect(project, {}, extras="train").install == "pixi install --environment=train"
    with pytest.raises(UsageError, match="CPU-only"):
        detect(project, {}, extras="laptop")
    with pytest.raises(UsageError, match="no environment for linux-64"):
        detect(project, {"pixi.toml": PIXI.replace('"linux-64", ', "")})


def test_a_pixi_manifest_without_a_lock_counts_if_pip_has_nothing_to_install(project):
    assert detect(project, {"pixi.toml": PIXI}).install == "pixi install --environment=full"
    recipe = detect(project, package(["x"], "optional-dependencies.test = ['pytest']"))
    assert recipe.install == f"{PIP} -e '.[test]'"
    assert "run `pixi lock`" in recipe.notices[0]
