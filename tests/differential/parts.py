"""What the projects are made of. `{n}` is a number that no other part of the project has."""

from typing import NamedTuple


class Part(NamedTuple):
    source: str
    weight: float = 1
    # "whole": its effect depends on one process seeing the whole run, so a split may change it.
    # "session": a crash changes it, since plain pytest's stand-in for a crash is a mere failure.
    # "stops": pytest may end before it has run every test.
    traits: str = ""


FORK = """
def test_{{n}}():
    pid = os.fork()
    if not pid:
        {}
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
"""
TESTS = {
    "passes": Part("def test_{n}(): pass", 14),
    "marked": Part("@pytest.mark.slow\ndef test_{n}(): pass", 3),
    "fails": Part("def test_{n}(): assert 1 == 2", 1.5),
    "skips": Part("def test_{n}(): pytest.skip('not today')"),
    "skip mark": Part("@pytest.mark.skipif(True, reason='no')\ndef test_{n}(): assert 0"),
    "xfails": Part("@pytest.mark.xfail\ndef test_{n}(): assert 0"),
    "xpasses": Part("@pytest.mark.xfail\ndef test_{n}(): pass", 0.5),
    "xpasses strictly": Part("@pytest.mark.xfail(strict=True)\ndef test_{n}(): pass", 0.3),
    "cases": Part("@pytest.mark.parametrize('x', [1, 'a b', 'c::d', 1])\ndef test_{n}(x): pass", 2),
    "no cases": Part("@pytest.mark.parametrize('x', [])\ndef test_{n}(x): pass", 0.3),
    "unstable ids": Part(
        # Without a 3, or `-k 'not 3'` would select other cases in each run of plain pytest too.
        "def address(_): return '0x' + os.urandom(6).hex().replace('3', '4')\n"
        "@pytest.mark.parametrize('x', range(3), ids=address)\n"
        "def test_{n}(x): pass"
    ),
    "class": Part("class Test{n}:\n    def test_a(self): pass\n    def test_b(self): pass", 2),
    "unittest": Part(
        "class Case{n}(unittest.TestCase):\n    def test_a(self):\n"
        "        for x in range(2):\n            with self.subTest(x=x): pass",
        0.5,
    ),
    "group": Part("@pytest.mark.xdist_group('g')\ndef test_{n}(): pass"),
    "doctest": Part("def helper_{n}():\n    '''\n    >>> 1 + 1\n    3\n    '''", 0.5),
    "warns": Part("def test_{n}(): warnings.warn('old', DeprecationWarning)", 0.5),
    "prints": Part("def test_{n}(): print('out'); os.write(2, b'\\xff err')", 0.5),
    "no such fixture": Part("def test_{n}(nothing_{n}): pass", 0.2),
    "calls sys.exit": Part("def test_{n}(): sys.exit(0)", 0.2),
    "changes folder": Part("def test_{n}(tmp_path): os.chdir(tmp_path)", 0.3),
    "runs in order": Part(
        "def test_{n}():\n    assert shared.RAN.get('last', -1) < {n} or shared.IS_REORDERED\n"
        "    shared.RAN['last'] = {n}",
        3,
    ),
    "sees all imports": Part("def test_{n}(): assert len(set(shared.NAMES)) == len(shared.NAMES)"),
    "sees the suite": Part("def test_{n}(request): assert request.node in request.session.items"),
    "child passes": Part(FORK.format("os._exit(0)"), 0.4),
    "child fails": Part(FORK.format("assert 0"), 0.3, "forks"),
    "child exits": Part(FORK.format("sys.exit(3)"), 0.2, "forks"),
    "exits with 0": Part("def test_{n}(): pytest.exit('enough', 0)", 0.15, "session stops"),
    "exits with 6": Part("def test_{n}(): pytest.exit('enough', 6)", 0.1, "session stops"),
    "exits": Part("def test_{n}(): pytest.exit('enough')", 0.1, "session stops"),
    "interrupts": Part("def test_{n}(): raise KeyboardInterrupt", 0.1, "session stops"),
    "asks to stop": Part(
        "def test_{n}(request): request.session.shouldstop = 'enough'", 0.1, "session stops"
    ),
    "asks to fail": Part(
        "def test_{n}(request): request.session.shouldfail = 'enough'", 0.1, "session stops"
    ),
}
CRASHES = ("os._exit(0)", "os.kill(os.getpid(), 11)", "os.kill(os.getpid(), 9)")

AT_IMPORT = {
    "registers": Part("shared.NAMES.append('name {n}')", 3),
    "registers twice": Part("shared.NAMES.append('same')", 3),
    "skips": Part("pytest.importorskip('no_such_module')", 2),
    "marks": Part("pytestmark = pytest.mark.slow"),
    "warns": Part("warnings.warn('old', DeprecationWarning)"),
    "raises": Part("import no_such_module", 0.6, "stops"),
    "has bad syntax": Part("def broken(:", 0.3, "stops"),
    "exits": Part("pytest.exit('no GPU', 0)", 0.2, "session stops"),
    "calls sys.exit": Part("sys.exit(0)", 0.1, "session stops"),
}

SCOPES = ("function", "class", "module", "package", "session")
FIXTURES = {
    "works": Part("yield", 4),
    "has cases": Part("yield", 2),
    "skips": Part("pytest.skip('no GPU')"),
    "fails": Part("raise RuntimeError('setup')"),
    "fails at teardown": Part("yield; raise RuntimeError('teardown')", 1, "session"),
    "exits": Part("pytest.exit('no GPU', 0)", 0.2, "session stops"),
    "exits at teardown": Part("yield; pytest.exit('done', 0)", 0.4, "session stops"),
    "fails the run at teardown": Part("yield; pytest.exit('leak', 3)", 0.3, "session stops"),
}

_WRAPPER = "@pytest.hookimpl(wrapper=True)\n"
_FINISH = "def pytest_sessionfinish(session, exitstatus):\n    "
_MODIFY = "def pytest_collection_modifyitems(session, config, items):\n    "
_LOOP = "def pytest_runtestloop(session):\n    "
# By hook. A project has at most one of each.
HOOKS = {
    "configure": {
        "exits": Part("def pytest_configure(): pytest.exit('no GPU', 0)", 0.2, "stops"),
        "refuses": Part("def pytest_configure(): raise pytest.UsageError('no')", 0.2, "stops"),
        "raises": Part("def pytest_configure(): 1 / 0", 0.1, "stops"),
        "prints": Part("def pytest_configure(): print('configured')", 3),
    },
    "sessionstart": {
        "exits": Part("def pytest_sessionstart(): pytest.exit('no GPU', 1)", 0.2, "stops"),
        "sets up": Part("def pytest_sessionstart(): shared.NAMES.append('same')", 3),
    },
    "ignore": {
        "one file": Part("collect_ignore = ['test_1.py']"),
        "by hook": Part(
            "def pytest_ignore_collect(collection_path):\n"
            "    return collection_path.name == 'test_0.py' or None"
        ),
    },
    "collect_file": {
        "makes items": Part("""
class Check(pytest.Item):
    def runtest(self): assert self.name != "inner_fails.py"
class Checks(pytest.File):
    def collect(self):
        for name in self.path.read_text().split(): yield Check.from_parent(self, name=name)
def pytest_collect_file(file_path, parent):
    if file_path.suffix == ".list": return Checks.from_parent(parent, path=file_path)"""),
        "yields modules": Part("""
class Listed(pytest.File):
    def collect(self):
        for name in self.path.read_text().split():
            yield pytest.Module.from_parent(self, path=self.path.with_name(name))
def pytest_collect_file(file_path, parent):
    if file_path.suffix == ".list": return Listed.from_parent(parent, path=file_path)"""),
    },
    "generate_tests": {
        "doubles": Part(
            "def pytest_generate_tests(metafunc):\n    metafunc.fixturenames.append('device')\n"
            "    metafunc.parametrize('device', ['cpu', 'cuda'])",
            1,
            "reorders",
        ),
    },
    "modifyitems": {
        "keeps every second": Part(_MODIFY + "items[:] = items[::2]"),
        "keeps the last": Part(
            _MODIFY + "config.hook.pytest_deselected(items=items[:-1]); items[:] = items[-1:]"
        ),
        "reverses": Part(_MODIFY + "items.reverse()", 1, "reorders"),
        "mixes": Part(_MODIFY + "items[:] = items[::2] + items[1::2]", 1, "reorders"),
        "repeats": Part(_MODIFY + "items += items[:1]", 0.5, "reorders"),
        "skips the first": Part(_MODIFY + "for i in items[:1]: i.add_marker(pytest.mark.skip)"),
        "refuses twins": Part(
            _MODIFY
            + "if len({i.name for i in items}) < len(items): raise pytest.UsageError('twins')",
            1,
            "stops",
        ),
        "empties and raises": Part(_MODIFY + "items.clear(); 1 / 0", 0.3, "stops"),
    },
    "collection_finish": {
        "wants five": Part(
            "def pytest_collection_finish(session):\n"
            "    if len(session.items) < 5: pytest.exit('too few', 1)",
            1,
            "stops",
        ),
    },
    "runtestloop": {
        "exits": Part(_LOOP + "pytest.exit('why', 1)", 0.5, "stops"),
        "only looks": Part(_LOOP + "assert session.testscollected >= 0"),
        "runs them itself": Part(
            _LOOP + "if session.testsfailed or session.config.option.collectonly: return None\n"
            "    for item, following in zip(session.items, [*session.items[1:], None]):\n"
            "        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)\n"
            "    return True",
            1,
            "session loops",
        ),
        "reverses them": Part(
            _WRAPPER + _LOOP + "session.items.reverse()\n    return (yield)",
            0.5,
            "session reorders loops",
        ),
        "fails afterwards": Part(
            _WRAPPER + _LOOP + "result = yield\n    session.testsfailed += 1\n    return result",
            0.5,
        ),
    },
    "runtest_setup": {
        "skips slow tests": Part(
            "def pytest_runtest_setup(item):\n"
            "    if item.get_closest_marker('slow'): pytest.skip('slow')"
        ),
    },
    "makereport": {
        "fails skips": Part(
            _WRAPPER + "def pytest_runtest_makereport():\n    report = yield\n"
            "    if report.skipped and not hasattr(report, 'wasxfail'):\n"
            "        report.outcome, report.longrepr = 'failed', 'no skips'\n    return report"
        ),
        "passes failures": Part(
            _WRAPPER + "def pytest_runtest_makereport():\n    report = yield\n"
            "    if report.failed and report.when == 'call':\n"
            "        report.outcome, report.longrepr = 'passed', None\n    return report",
            1,
            "session",
        ),
    },
    "logreport": {
        "raises on a skip": Part(
            "def pytest_runtest_logreport(report): assert not report.skipped", 0.3, "session stops"
        ),
        "counts": Part("def pytest_runtest_logreport(report): shared.REPORTS.append(report)"),
    },
    "sessionfinish": {
        "fails on a skip": Part(
            _FINISH + "reporter = session.config.pluginmanager.get_plugin('terminalreporter')\n"
            "    if reporter.stats.get('skipped'): session.exitstatus = 1",
            2,
            "session",
        ),
        "always passes": Part(_FINISH + "session.exitstatus = 0", 1, "session"),
        "sets 7": Part(_FINISH + "session.exitstatus = 7", 0.5, "session"),
        "accepts no tests": Part(_FINISH + "if exitstatus == 5: session.exitstatus = 0"),
        "raises": Part(_FINISH + "1 / 0", 0.3, "session unwritten"),
        "exits": Part(_FINISH + "pytest.exit('leak', 9)", 0.3, "session unwritten"),
        "keeps a total": Part(
            _FINISH + "if session.testsfailed == 1: session.exitstatus = 0", 1, "session whole"
        ),
        "leaves it to the controller": Part(
            _FINISH + "if not hasattr(session.config, 'workerinput'): session.exitstatus = 8",
            0.5,
            "session",
        ),
    },
    "unconfigure": {
        "raises": Part("def pytest_unconfigure(): 1 / 0", 0.2, "session"),
        "prints": Part("def pytest_unconfigure(): print('bye')", 3),
    },
}

OPTIONS = {
    "-x": Part("-x", 1, "stops"),
    "--maxfail": Part("--maxfail=2", 1, "stops"),
    "-k": Part("-k 'not 3'"),
    "-k nothing": Part("-k nothing", 0.3),
    "-m": Part("-m 'not slow'"),
    "--deselect": Part("--deselect=test_0.py"),
    "-W": Part("-W error::DeprecationWarning", 1, "stops"),
    "--continue": Part("--continue-on-collection-errors"),
    "--co": Part("--collect-only", 0.4),
    "--runxfail": Part("--runxfail"),
    "importlib": Part("--import-mode=importlib"),
    "doctests": Part("--doctest-modules"),
    "--lf": Part("--lf"),
    "--ff": Part("--ff", 1, "reorders"),
    "-s": Part("-s"),
    "-v": Part("-vv -rA"),
    "a file": Part("test_0.py", 0.5),
    "backwards": Part("test_1.py test_0.py", 0.5, "reorders"),
    "no such test": Part("test_0.py::nothing", 0.2, "stops"),
}
