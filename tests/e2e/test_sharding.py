"""Each test runs exactly once, however the suite is divided."""

import json

import pytest

from tests.e2e.suites import MIXED, passing, tally
from tests.harness import ALSO_ON_LOGS, LOCAL, gate, reached, slow_case

FILE = "--remote-gpu-isolate=file"
# With `isolate=file` and such a conftest, the process that collects a file does not run it.
COLLECTS_TWICE = {"conftest.py": "def pytest_sessionstart(): pass"}


def record_durations(project, durations):
    for provider in ("local", "vast"):
        history = json.dumps({"version": 1, "durations": durations})
        project.write({f".pytest_cache/v/remotegpu/history-{provider}": history})


def machines_of(result):
    return {test["machine"] for test in result.report["tests"]}


@pytest.mark.slow
@pytest.mark.parametrize("own", ["", "7"])
def test_all_machines_have_one_hash_seed(project, own):
    source, notes = tally(project)
    project.write(passing(2), conftest=f"import os\n{source}note(os.environ['PYTHONHASHSEED'])")
    assert project.local("--remote-gpu-shards=2", env={"PYTHONHASHSEED": own}).code == 0
    (seed,) = set(notes())
    assert seed.isdecimal()
    assert not own or seed == own


def test_parameters_from_a_set(project, remote):
    source, notes = tally(project)
    body = """
import pytest, time
@pytest.mark.parametrize("word", {"ab", "cd", "ef", "gh", "ij", "kl", "mn", "op"})
def test_word(word): note(__name__ + word); time.sleep(0.3)
"""
    project.write(test_a=source + body, test_b=source + body)
    result = remote("--remote-gpu-shards=3")
    assert (result.code, len(result.outcomes)) == (0, 16), result
    assert len(notes()) == len(set(notes())) == 16


@pytest.mark.parametrize("isolate", ["file", "none"])
def test_random_parameters(project, remote, isolate):
    source, notes = tally(project)
    body = """
import os, pytest, random, time
@pytest.mark.parametrize("x", [random.random() for _ in range(6)])
def test_random(x): note(f"{os.getpid()} {x}"); time.sleep(0.4)
"""
    project.write(test_a=source + body, test_b="def test_b(): pass")
    result = remote("--remote-gpu-shards=2", f"--remote-gpu-isolate={isolate}")
    assert (result.code, result.totals) == (0, {"passed": 7}), result
    processes, values = zip(*map(str.split, notes()), strict=True)
    assert len(set(processes)) == 1
    assert {f"test_a.py::test_random[{x}]" for x in values} < set(result.outcomes)


def test_a_random_number_of_parameters(project, remote):
    project.write(COLLECTS_TWICE)
    counter = project.base / "collections"
    project.write(
        test_a=f"""
        import os, pytest
        with open({str(counter)!r}, "a") as file: file.write("x")
        @pytest.mark.parametrize("x", range(os.path.getsize(file.name) + 1))
        def test_growing(x): pass
        """
    )
    result = remote(FILE)
    assert (result.code, result.totals) == (0, {"passed": 3}), result


@ALSO_ON_LOGS
def test_tests_that_disappear_are_errors(project, remote):
    project.write(COLLECTS_TWICE)
    seen = project.base / "seen"
    project.write(
        test_a=f"""
        import os, pytest
        if os.path.exists({str(seen)!r}):
            pytest.skip("the GPU has gone", allow_module_level=True)
        open({str(seen)!r}, "w").close()
        def test_a(): pass
        """
    )
    result = remote(FILE)
    assert (result.code, result.outcomes) == (3, {"test_a.py::test_a": "error"}), result
    assert "the GPU has gone" in result.output


def test_durations_that_match_nothing(project, remote):
    project.write(passing(5))
    record_durations(project, {"gone.py::test": 100, "test_00.py::renamed": 3, "bad": "text"})
    result = remote("--remote-gpu-shards=3")
    assert (result.code, len(result.outcomes)) == (0, 10), result


def test_no_machine_for_an_empty_shard(project, remote):
    project.write(passing(3, tests=1))
    record_durations(project, {"test_00.py::test_0": 1000})
    result = remote("--remote-gpu-shards=4")
    assert (result.code, len(result.report["machines"])) == (0, 3), result


def test_a_file_without_test_functions_may_have_many_tests(project):
    args = ("--remote-gpu-dry-run", "--remote-gpu-shards=3")
    project.write(test_a="def test_a(): pass", test_b="")
    assert "2 test files, 1 shard" in project.local(*args).output
    project.write(test_b="from pytest_bdd import scenarios\nscenarios('features')")
    assert "2 test files, 3 shards" in project.local(*args).output


def test_each_file_has_its_own_globals(project, remote):
    body = "import shared\nshared.MODE = {0!r}\ndef test_mode(): assert shared.MODE == {0!r}"
    project.write(shared="", test_a=body.format("a"), test_b=body.format("b"))
    assert remote(FILE).totals == {"passed": 2}
    assert remote().totals == {"passed": 1, "failed": 1}


def test_a_file_that_relies_on_the_import_of_another(project, remote):
    project.write(
        {"library/__init__.py": "", "library/part.py": ""},
        test_a="import library\ndef test_a(): library.part\ndef test_left_out(): pass",
        test_b="import library.part\ndef test_b(): pass",
    )
    args = ("--remote-gpu-shards=2", "-k", "not left_out")
    result = remote(*args)
    assert (result.code, result.totals) == (0, {"passed": 2}), result
    assert "collected 3 items / 1 deselected" in result.output
    assert "uses library.part without importing it" in remote(*args, FILE).output


def test_files_that_the_plan_did_not_foresee(project, remote):
    project.write(
        {f"case{number}.yaml": "" for number in range(5)} | passing(2),
        test_ignored="def test_ignored(): assert 0",
        conftest="""
        import pytest
        collect_ignore = ["test_ignored.py"]
        class Check(pytest.Item):
            def runtest(self): pass
        class Yaml(pytest.File):
            def collect(self): yield Check.from_parent(self, name="case")
        def pytest_collect_file(file_path, parent):
            if file_path.suffix == ".yaml": return Yaml.from_parent(parent, path=file_path)
        """,
    )
    plain, result = project.pytest(), remote("--remote-gpu-shards=3")
    assert (result.code, result.cases) == (0, plain.cases), result


@pytest.mark.parametrize(
    "args", ["-ra", "--lf", slow_case("--ff"), "--co -q", slow_case("-k nothing")]
)
def test_the_outcome_is_that_of_plain_pytest(project, remote, args):
    project.write(MIXED)
    project.pytest()
    plain, result = project.pytest(*args.split()), remote("--remote-gpu-shards=2", *args.split())
    assert (result.code, result.cases) == (plain.code, plain.cases), result
    if args == "-ra":
        # Over logs, the machine's own pytest has another path.
        assert result.summary.splitlines()[-12:] == plain.summary.splitlines()[-12:]
        assert result.summary.split("FAILURES")[1] == plain.summary.split("FAILURES")[1]


@ALSO_ON_LOGS
def test_a_collection_error_in_one_shard_runs_nothing(project, remote):
    project.write(passing(3), test_broken="import no_such_module")
    result = remote("--remote-gpu-shards=3")
    assert (result.code, result.outcomes) == (2, {"test_broken.py": "error"}), result


def test_junit_totals_of_two_shards(project, remote):
    project.write(passing(1), test_b="def test_0(): pass\ndef test_1(): assert 0")
    suite = remote("--remote-gpu-shards=2").suite
    assert (len(list(suite)), suite.tests, suite.failures, suite.errors) == (4, 4, 1, 0)


def test_odd_file_names_and_ids(project, remote):
    body = """
    import pytest
    @pytest.mark.parametrize("text", ["\\x1b[2J", "a\\nb", "\\U0001f600", "x" * 5000])
    def test_id(text): print(text, "\\udcff".encode(errors="backslashreplace"))
    """
    escape = "disable_test_id_escaping_and_forfeit_all_rights_to_community_support = true"
    project.write({"test_é 'x' $y.py": body, "pytest.ini": f"[pytest]\n{escape}"})
    result = remote("-v")
    assert (result.code, len(result.outcomes), len(result.cases)) == (0, 4, 4), result
    assert "\x1b[2J" not in result.output


def test_one_parametrized_function_uses_every_machine(project):
    source, notes = tally(project)
    project.write(
        test_a=f"""{source}
import os, pytest, time
@pytest.mark.parametrize("x", range(300))
def test_x(x):
    note(f"{{x}} {{os.environ['REMOTE_GPU_SHARD']}}")
    with open({str(project.base / "tally")!r}) as file:
        if len({{line.split()[1] for line in file}}) < 3: time.sleep(0.3)
"""
    )
    result = project.local("--remote-gpu-shards=3")
    assert (result.code, len(result.outcomes), len(machines_of(result))) == (0, 300, 3), result
    assert sorted(int(note.split()[0]) for note in notes()) == list(range(300))


def test_a_group_stays_together_and_in_order(project):
    source, notes = tally(project)
    body = f"""{source}
import os, pytest, time
def cases(group): return [pytest.param(x, marks=pytest.mark.xdist_group(group)) for x in range(4)]
def run(group, x): note(f"{{group}} {{os.environ['REMOTE_GPU_SHARD']}} {{x}}"); time.sleep(0.15)
@pytest.mark.parametrize("x", range(8))
def test_free(x): run("free", x)
@pytest.mark.parametrize("x", cases("shared"))
def test_shared(x): run("shared", f"{{__name__}}{{x}}")
@pytest.mark.parametrize("x", cases(__name__))
def test_own(x): run(__name__, x)
"""
    project.write(test_a=body, test_b=body)
    assert project.local("--remote-gpu-shards=3").totals == {"passed": 32}
    for group in ("shared", "test_a", "test_b"):
        ran = [note.split()[1:] for note in notes() if note.split()[0] == group]
        assert len({machine for machine, _ in ran}) == 1
        assert ran == sorted(ran)


def test_with_isolation_the_longest_file_goes_first(project):
    source, notes = tally(project)
    held = project.base / "held"
    body = f"{source}def test_it(): note(__name__); {gate(held)}"
    project.write({f"test_{name}.py": body for name in "abcd"})
    record_durations(project, {f"test_{n}.py::test_it": s for n, s in zip("abcd", (1, 9, 2, 8))})  # noqa: B905
    run = project.start(*LOCAL, "--remote-gpu-shards=2", FILE)
    run.wait_for(lambda: reached(held) == 2)
    assert sorted(notes()) == ["test_b", "test_d"]
    held.touch()
    assert run.finish().code == 0
