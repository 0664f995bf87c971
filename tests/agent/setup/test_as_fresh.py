"""A kept machine gives a fresh machine's result: one case for each way in which it might not."""

import os
import shutil

import pytest

from tests.agent.setup.machines import PIP, Host
from tests.wheels import make_wheel

LIST = "find . -mindepth 1 -name __pycache__ -prune -o -printf '%y %m %p\n' | sort -k3"
FILL_IN = "for each in *.in; do cp -u $each ${each%.in}.py; done"


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "host")


@pytest.fixture
def run(project, host):
    """Sets the machine up for the project as it is now, and returns what a script prints there."""

    def run(script="", **settings):
        return host.set_up(project.path, **settings) or host.shell(script)

    return run


def counting(project, step):
    return f"printf x >> {project.base / step}"


def count(project, step):
    return (project.base / step).stat().st_size


@pytest.mark.parametrize(
    "mess",
    [
        "echo 1 > golden.txt",
        "mkdir -p empty data/new/deeper .hypothesis; touch .hypothesis/example",
        "rm -r data",
        "rm data/table; mkdir data/table; touch data/table/inner",
        "chmod 700 data; chmod +x data/table",
        "mkdir locked; touch locked/file; chmod 0 locked",
        "mv data moved; ln -s moved data",
        "cp -p data/table was; printf 2 > data/table; touch -r was data/table; rm was",
        "git init -q data; mkdir env; touch env/pyvenv.cfg; mkfifo pipe",
    ],
)
def test_what_a_test_has_done_to_the_tree_is_undone(project, run, mess):
    project.write({"data/table": "1"})
    look = f"{LIST}; cat data/table"
    fresh = run(f"{look}; {mess}")
    assert run(look) == fresh


def test_cleaning_follows_no_link(project, run):
    project.write({"data/table": "1", "../outside/table": "theirs"})
    run(f"rm -r data; ln -s {project.base}/outside data")
    assert (run("cat data/table"), (project.base / "outside/table").read_text()) == ("1", "theirs")


@pytest.mark.parametrize("before", ["file", "link", "folder"])
@pytest.mark.parametrize("after", ["file", "link", "folder"])
def test_a_path_may_change_its_type(project, run, tmp_path, before, after):
    project.write({"real/inner": "real"})
    path = project.path / "it"
    for kind in (before, after):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(True)
        if kind == "link":
            path.symlink_to("real")
        else:
            project.write({"it" if kind == "file" else "it/inner": kind})
        kept = run(f"{LIST}; cat real/inner it/inner")
    fresh = Host(tmp_path / "fresh", keep=False)
    fresh.set_up(project.path)
    assert kept == fresh.shell(f"{LIST}; cat real/inner it/inner")


@pytest.mark.parametrize("step", ["install", "build"])
@pytest.mark.parametrize("atime", [True, False], ids=["atime", "noatime"])
def test_generated_modules_follow_their_templates(project, run, monkeypatch, step, atime):
    if not atime:
        monkeypatch.setattr("pytest_remotegpu.agent.setup.inputs._records_reads", lambda _: False)
    project.write({"a.in": "a", "b.in": "b", "list": "c d"})
    steps = {step: f"{FILL_IN}; for name in $(cat l?st); do echo > $name.py; done"}
    assert run("echo *.py", **steps) == "a.py b.py c.py d.py"
    (project.path / "b.in").unlink()
    assert run("echo *.py", **steps) == "a.py c.py d.py"
    project.write({"list": "c"})
    assert run("echo *.py", **steps) == "a.py c.py"
    project.write({"e.in": "e"})
    assert run("echo *.py; echo spoilt > a.py", **steps) == "a.py c.py e.py"
    assert run("cat a.py", **steps) == "a"


def test_other_edits_keep_the_install_and_the_build(project, run):
    project.write({"a.in": "a", "lib.py": "", "README.md": "", "tests/case.json": "1"})
    steps = {
        "install": f"cat READ*; {counting(project, 'installs')}",
        "build": f"test -e a.py || {counting(project, 'builds')}; {FILL_IN}",
    }
    run("touch golden.txt", **steps)
    project.write({"lib.py": "1", "new.py": "", "README.md": "1", "tests/test_new.py": ""})
    run(**steps)
    assert (count(project, "installs"), count(project, "builds")) == (1, 1)
    project.write({"a.in": "new"})
    run(**steps)
    assert (count(project, "installs"), count(project, "builds")) == (1, 2)


@pytest.mark.parametrize(
    "build",
    ["mkdir out && cp data out/made", "mkdir -p out; cat data >> out/made", "sed -i s/1/1,/ data"],
    ids=["fails", "appends", "edits"],
)
def test_a_build_that_cannot_run_twice_starts_clean(project, run, build):
    project.write({"data": "1"})
    fresh = run("cat data out/made", build=build)
    assert fresh.startswith("1")
    assert run("cat data out/made", build=build) == fresh


def test_a_variable_that_a_build_script_reads(project, run):
    project.write({"tools/make.sh": "test -e mode || echo $MODE > mode"})
    for mode in ("fast", "slow"):
        assert run("cat mode", build="sh tools/make.sh", env={"MODE": mode}) == mode


def test_a_failed_build_keeps_the_install(project, run):
    project.write(lib="")
    steps = {"install": counting(project, "installs"), "build": "touch half; grep -q 1 l?b.py"}
    assert run(**steps) == "build"
    project.write(lib="1")
    assert (run(**steps), count(project, "installs")) == ("", 1)


def test_a_new_package_is_installed(project, run):
    """An editable install has a fixed list of packages."""
    project.write({"one/__init__.py": ""})
    run(install="echo */ > packages")
    project.write({"two/__init__.py": ""})
    assert run("cat packages", install="echo */ > packages") == "one/ two/"


def test_the_first_run_has_the_files_own_times(project, run):
    project.write({"table": ""})
    os.utime(project.path / "table", (0, 1_500_000_000))
    assert run("stat -c %Y table") == "1500000000"


def test_a_warning_at_compile_time_is_not_hidden_by_bytecode(project, run):
    project.write(lib="print(1 is 1)")
    assert run("python -c 'import lib'") == "True"
    assert run("python -W error -c 'import lib'", args=["-W", "error"]) == ""


@pytest.mark.parametrize("own_environment", [False, True], ids=["rented", "own host"])
@pytest.mark.parametrize("by", ["option", "file", "test"])
def test_a_package_that_is_no_longer_asked_for_is_gone(project, host, run, by, own_environment):
    # A stand-in, or pip would be put into each new environment.
    (host.site / "pip.py").write_text("print('pip')")
    project.write({"pip.sh": PIP, "requirements.txt": "old==1" if by == "file" else ""})
    install, look = "sh pip.sh $(cat requirements.txt)", "python -c 'import old; print(1)'"
    settings = {"install": install, "own_environment": own_environment}
    first = {**settings, "install": f"{install} old==1"} if by == "option" else settings
    assert run(f"sh pip.sh old==1; {look}" if by == "test" else look, **first) == "1"
    project.write({"requirements.txt": ""})
    assert run(look, **settings) == ""
    assert {path.name for path in host.site.iterdir()} <= {"pip.py", "__pycache__"}


def test_an_edited_kernel_keeps_the_packages_and_the_hosts_stay_untouched(project, host, run):
    (host.site / "pip.py").write_text("print('pip')")
    project.write({"pip.sh": PIP, "kernel.cu": "1"})
    install = f"python -c 'import big' || {{ sh pip.sh big==1; {counting(project, 'downloads')}; }}"
    run(install=install, own_environment=True)
    project.write({"kernel.cu": "2"})
    run(install=install, own_environment=True)
    assert count(project, "downloads") == 1
    assert {path.name for path in host.site.iterdir()} <= {"pip.py", "__pycache__"}


def test_the_images_own_version_comes_back_or_the_machine_is_given_up(project, host, image, run):
    (host.site / "image.pth").write_text(str(image.site_packages))
    wheels = project.base / "wheels"
    for version in ("1.15", "1.16"):
        make_wheel(wheels, "half-dozen", version)
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_CONFIG_FILE": os.devnull}
    shutil.unpack_archive(wheels / "half_dozen-1.16-py3-none-any.whl", host.site, "zip")
    info = host.site / "half_dozen-1.16.dist-info"
    files = ["half_dozen.py", *(f"{info.name}/{path.name}" for path in info.iterdir())]
    (info / "RECORD").write_text("".join(f"{name},,\n" for name in files))
    look = "python -c 'import half_dozen as it; print(it.version)'"
    older = {"install": "pip install -q half-dozen==1.15", "env": env}
    assert [run(look, **older), run(look, env=env), run(look, **older)] == ["1.15", "1.16", "1.15"]
    shutil.rmtree(wheels)
    assert run(look, env=env) == "reuse"


def test_a_conda_environment_is_active_in_each_run(project, host, run):
    (host.site / "pip.py").write_text("print('pip')")
    prefix = host.python.parents[1]
    project.write({f"{prefix}/conda-meta/history": "", f"{prefix}/bin/nvcc": ""})
    (prefix / "bin/nvcc").chmod(0o755)
    for _ in range(2):
        found = run("echo $CONDA_PREFIX; command -v nvcc", activate="", own_environment=True)
        assert found.split() == [str(prefix), f"{prefix}/bin/nvcc"]


def test_a_machine_that_has_lost_its_files_is_given_up(project, host, run):
    project.write(test_a="", test_b="")
    run()
    shutil.rmtree(host.home)
    host.home.mkdir()
    project.write(test_b="1")
    assert run() == "reuse"
