"""What makes a process for each file cheap, and that no test can tell."""

import pytest

from tests.e2e.suites import TORCH

HEAVY = """
    import os, warnings
    MODE = os.environ.get("HEAVY_MODE")
    open(os.environ["IMPORTS"], "a").write("x")
    warnings.warn("heavy is old")
"""
USER = """
    import heavy
    def test_it():
        assert (heavy.MODE, hasattr(heavy, "touched")) == (None, False)
        heavy.touched = True
"""


@pytest.fixture(autouse=True)
def _isolate_files(project):
    project.environment["REMOTE_GPU_ISOLATE"] = "file"


@pytest.fixture
def run(project, tmp_path):
    def run(source=HEAVY):
        project.write({"../site/heavy/__init__.py": source})
        variables = {"PYTHONPATH": str(tmp_path / "site"), "IMPORTS": str(tmp_path / "imports")}
        result = project.local("--remote-gpu-preload=heavy", "--remote-gpu-shards=1", env=variables)
        assert (result.code, set(result.totals)) == (0, {"passed"}), result
        return result, len((tmp_path / "imports").read_text())

    return run


def test_one_import_serves_every_file(project, run):
    project.write(test_a=USER, test_b=USER, test_c=USER)
    project.write(test_without="import sys\ndef test_it(): assert 'heavy' not in sys.modules")
    result, imports = run()
    assert imports == 1
    assert "heavy is old" in result.output


def test_a_file_that_prepares_its_import_gets_a_fresh_one(project, run):
    project.write(
        {
            "own/heavy.py": "MODE = 'own'",
            "own/test_shadow.py": "import heavy\ndef test_it(): assert heavy.MODE == 'own'",
        },
        test_early="""
        import os
        os.environ["HEAVY_MODE"] = "early"
        import heavy
        def test_it(): assert heavy.MODE == "early"
        """,
        test_late="""
        def test_it(monkeypatch):
            monkeypatch.setenv("HEAVY_MODE", "late")
            import heavy
            assert heavy.MODE == "late"
        """,
        test_plain=USER,
    )
    assert run()[0].totals == {"passed": 4}


@pytest.mark.parametrize("trouble", ["conftest", "thread"])
def test_where_forking_is_unsafe_each_file_imports_for_itself(project, run, trouble):
    if trouble == "conftest":
        project.write(conftest="import os\nos.environ['HEAVY_MODE'] = 'c'\nimport heavy")
        project.write(test_it="import heavy\ndef test_it(): assert heavy.MODE == 'c'")
        assert run()[1] > 1
    else:
        thread = "threading.Thread(target=threading.Event().wait, daemon=True)"
        project.write(test_it="import heavy\ndef test_it(): assert heavy.thread.is_alive()")
        assert run(f"{HEAVY}\n    import threading; thread = {thread}; thread.start()")[1] > 1


@pytest.mark.parametrize(
    ("source", "imports"),
    [("", 1), ("import socket; server = socket.create_server(('127.0.0.1', 0))", 2)],
)
def test_a_process_waits_to_run_its_file_unless_it_would_be_in_the_way(project, source, imports):
    project.write(test_it=f"{source}\nopen('imports', 'a').write('x')\ndef test_it(): pass")
    assert project.local().code == 0
    assert len((project.path / "imports").read_text()) == imports


def test_a_plugin_that_starts_a_thread_is_loaded_in_each_process(project):
    project.write(
        {
            "../site/threaded.py": """
        import threading
        thread = threading.Thread(target=threading.Event().wait, daemon=True)
        thread.start()
        """
        },
        test_it="import threaded\ndef test_it(): assert threaded.thread.is_alive()",
    )
    options = ("--remote-gpu-provider=local", "-p", "threaded")
    result = project.remotegpu("run", *options, env={"PYTHONPATH": str(project.base / "site")})
    assert (result.code, result.totals) == (0, {"passed": 1}), result


def test_among_quick_tests_the_right_one_is_blamed(project, remote):
    project.write(
        TORCH,
        test_it="""
        import os, pytest, torch
        @pytest.mark.parametrize("n", range(300))
        def test_it(n):
            open(os.path.expanduser("~/ran"), "a").write(f"{n} ")
            if n == 40: os._exit(0)
            if n == 90: torch.launch_bad_kernel()
            assert n != 140
        def test_each_ran_once():
            assert open(os.path.expanduser("~/ran")).read().split() == [*map(str, range(300))]
        """,
    )
    result = remote("--remote-gpu-shards=1")
    failed = [name for name, test in result.tests.items() if test["outcome"] != "passed"]
    assert (failed, len(result.tests)) == (["test_it[40]", "test_it[90]", "test_it[140]"], 301), (
        result
    )


@pytest.mark.parametrize("spared", [False, True])
def test_filters_see_the_warnings_of_a_preloaded_import(project, tmp_path, spared):
    source = "import warnings; warnings.warn('heavy is old', DeprecationWarning)"
    filters = "error" + "\n  ignore::DeprecationWarning:heavy$" * spared
    ini = f"[pytest]\nfilterwarnings =\n  {filters}"
    project.write({"../site/heavy/__init__.py": source, "pytest.ini": ini})
    project.write(test_it="import heavy\ndef test_it(): pass")
    result = project.local("--remote-gpu-preload=heavy", env={"PYTHONPATH": str(tmp_path / "site")})
    assert result.code == (0 if spared else 2), result


def test_what_a_preloaded_module_imports_does_not_stand_in_for_the_projects_own(project, run):
    project.write(
        {"../site/light.py": "WHOSE = 'installed'", "light.py": "WHOSE = 'own'"},
        test_it="import light, heavy\ndef test_it(): assert light.WHOSE == 'own'",
    )
    run(f"{HEAVY}\n    import light")


@pytest.mark.parametrize(
    "conftest",
    [
        "import fcntl; fcntl.flock(lock := open('shared', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
        "import atexit, os; open('shared', 'w').close(); atexit.register(os.remove, 'shared')",
    ],
    ids=["lock", "exit handler"],
)
def test_no_process_waits_whose_conftest_counts_on_being_the_only_one(project, conftest):
    body = "def test_it(): open('shared').close()"
    project.write(conftest=conftest, test_a=body, test_b=body)
    result = project.local("--remote-gpu-shards=1")
    assert (result.code, result.totals) == (0, {"passed": 2}), result


def test_a_plugins_temporary_folder_outlives_the_first_file(project):
    body = "import os, tidy\ndef test_it(): os.listdir(tidy.folder.name)"
    project.write(tidy="import tempfile; folder = tempfile.TemporaryDirectory()", test_a=body)
    options = ("--remote-gpu-provider=local", "-p", "tidy")
    result = project.remotegpu("run", *options, env={"PYTHONPATH": str(project.path)})
    assert (result.code, result.totals) == (0, {"passed": 1}), result


def test_a_plugin_of_the_project_knows_its_worker_when_it_is_imported(project):
    project.write(
        own="import os\nWORKER = os.environ.get('REMOTE_GPU_WORKER')",
        test_it="import own\ndef test_it(): assert own.WORKER in ('0', '1')",
    )
    result = project.local("-p", "own", "-n2", env={"PYTHONPATH": str(project.path)})
    assert (result.code, result.totals) == (0, {"passed": 1}), result


def test_the_narrowed_searches_miss_no_fixture_and_end_before_the_tests(project):
    """Each fixture here is found in another way: in a module of pytest's, a class, and a plugin."""
    project.write(
        conftest="""
            import pytest
            class Plugin:
                @pytest.fixture
                def card(self): return 7
            def pytest_configure(config): config.pluginmanager.register(Plugin())
        """,
        test_a="""
            import _pytest.fixtures, _pytest.main, _pytest.pathlib
            def test_it(tmp_path, tmpdir, caplog, card):
                assert _pytest.main.scandir is _pytest.pathlib.scandir
                assert not hasattr(_pytest.fixtures, "dir")
        """,
    )
    assert project.local().code == 0


def test_a_process_does_not_weigh_the_other_files_of_its_folder(project):
    conftest = """
        import os, pytest
        @pytest.hookimpl(wrapper=True)
        def pytest_ignore_collect(collection_path):
            os.environ["SEEN"] = os.environ.get("SEEN", "") + collection_path.name
            return (yield)
    """
    test = "import os\ndef test_it(): assert os.environ['SEEN'] == os.path.basename(__file__)"
    project.write(conftest=conftest, test_a=test, test_b=test)
    assert project.local().code == 0


@pytest.mark.parametrize("args", [(), ("./pkg/../pkg/", "linked", "test_link.py", "é f")])
def test_the_narrowed_listing_loses_no_file(project, args):
    failing = "def test_it(): assert False"
    names = ("pkg/test_a.py", "pkg/deep/test_b.py", "é f/test_c.py", ".real/test_d.py", ".e/e.py")
    project.write({"pkg/__init__.py": "", **dict.fromkeys(names, failing)})
    (project.path / "linked").symlink_to(".real")
    (project.path / "test_link.py").symlink_to(".e/e.py")
    plain, remote = project.pytest(*args), project.local(*args)
    assert (remote.code, remote.totals) == (1, {"failed": 5}), remote
    assert remote.cases == plain.cases


@pytest.mark.parametrize(("mode", "imports"), [(None, 2), ("early", 5)])
def test_in_one_collection_the_processes_after_a_crash_share_an_import(
    project, tmp_path, mode, imports
):
    project.write(
        {"../site/heavy.py": HEAVY},
        conftest=f"import os; os.environ['HEAVY_MODE'] = {mode!r}" if mode else "",
        test_it=f"""
        import heavy, os, pytest
        @pytest.mark.parametrize("n", range(3))
        def test_crash(n): heavy.touched = True; os.abort()
        def test_last(): assert (heavy.MODE, hasattr(heavy, "touched")) == ({mode!r}, False)
        """,
    )
    variables = {"PYTHONPATH": str(tmp_path / "site"), "IMPORTS": str(tmp_path / "imports")}
    args = ("--remote-gpu-isolate=none", "--remote-gpu-preload=heavy", "--remote-gpu-shards=1")
    result = project.local(*args, env=variables)
    assert list(result.outcomes.values()) == ["failed"] * 3 + ["passed"], result
    assert len((tmp_path / "imports").read_text()) == imports
