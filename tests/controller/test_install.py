import pytest

from pytest_remotegpu.controller.install import Project, detect_install, nearest_project

PACKAGE = '[project]\nname = "a"\ndependencies = []\n'
EXTRAS = PACKAGE + "optional-dependencies = "


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({}, None),
        ({"pyproject.toml": "[tool.ruff]"}, None),
        ({"pyproject.toml": PACKAGE, "requirements.txt": ""}, "-e ."),
        ({"pyproject.toml": EXTRAS + "{dev = [], Tests = []}"}, "-e '.[Tests]'"),
        ({"pyproject.toml": EXTRAS + "{dev = [], docs = []}"}, "-e '.[dev]'"),
        (
            {"pyproject.toml": PACKAGE + '[dependency-groups]\nbase = ["x>=1"]\n'
             'test = ["y", {include-group = "base"}, {include-group = "test"}]'},
            "-e . y 'x>=1'",
        ),
        ({"setup.py": "setup(extras_require={'test': []})"}, "-e '.[test]'"),
        ({"setup.py": "extras = dict(dev=[])\nsetup(extras_require=extras)"}, "-e '.[dev]'"),
        ({"setup.py": "1", "setup.cfg": "[options.extras_require]\ntest = x"}, "-e '.[test]'"),
        ({"setup.py": "setup()", "requirements.txt": ""}, "-e . -r requirements.txt"),
        (
            {"requirements.txt": "", "tests/requirements.txt": "", "requirements-dev.txt": ""},
            "-r requirements.txt -r tests/requirements.txt",
        ),
        ({"pyproject.toml": '[project]\ndependencies = ["x"]\n[tool.uv]\npackage = false'}, "x"),
    ],
)  # fmt: skip
def test_detection(project, files, arguments):
    project.write(files)
    expected = f"python -m pip install {arguments}" if arguments else ""
    assert detect_install(nearest_project(project.path, project.path), project.path) == expected


def test_the_nearest_package_of_a_monorepo(project):
    project.write({"pyproject.toml": PACKAGE, "libs/a b/setup.py": "setup()", "libs/a b/t/x": ""})
    nearest = nearest_project(project.path / "libs/a b/t", project.path)
    assert detect_install(nearest, project.path) == "python -m pip install -e './libs/a b'"


def test_a_version_after_a_tag(project):
    project.write({"pyproject.toml": '[build-system]\nrequires = ["hatch-vcs"]'})
    project.commit()
    project.git("tag", "release/v2.1")
    sha = project.commit()
    version = Project(project.path).version_variables()["SETUPTOOLS_SCM_PRETEND_VERSION"]
    assert version == f"2.2.dev1+g{sha[:7]}"
