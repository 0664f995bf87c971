"""Small projects that several tests run."""

from tests.simulators.image import STANDINS

MIXED = {
    "pytest.ini": "[pytest]\nmarkers = gpu\ntestpaths = tests\n",
    "tests/conftest.py": """
        import warnings
        import pytest

        warnings.warn("from the conftest", UserWarning)

        @pytest.fixture
        def broken_setup():
            raise RuntimeError("no device")

        @pytest.fixture
        def noisy():
            print("setting up")
            yield
            print("tearing down")
    """,
    "tests/test_outcomes.py": '''
        """A module."""
        import logging, sys, warnings
        import pytest

        def test_pass(noisy):
            """Passes."""
            print("passing")

        def test_fail(noisy):
            print("to stdout")
            print("to stderr", file=sys.stderr)
            logging.getLogger("lib").warning("to the log")
            numbers = [1, 2, 3]
            assert numbers == [1, 2, 4]

        def test_chained():
            try:
                {}["key"]
            except KeyError as error:
                raise ValueError("reprcrash reprtraceback") from error

        def test_setup_error(broken_setup): pass

        @pytest.mark.skip(reason="not today")
        def test_skip(): pass

        def test_skip_inside():
            pytest.skip("no card")

        @pytest.mark.xfail(reason="known")
        def test_xfail(): assert 0

        @pytest.mark.xfail(reason="fixed")
        def test_xpass(): pass

        @pytest.mark.xfail(strict=True)
        def test_strict_xpass(): pass

        def test_warns():
            warnings.warn("careful", DeprecationWarning)
    ''',
    "tests/test_skipped_module.py": 'import pytest\npytest.importorskip("no_such_module")\n',
    "tests/deep/test_cases.py": """
        import pytest

        @pytest.mark.gpu
        @pytest.mark.parametrize("text", ["a::b", "[x]", "two words", "é\\n", "$(id)"])
        def test_ids(text):
            assert text != "[x]"

        class TestClass:
            def test_method(self): pass
            def test_other(self): assert "left" == "right"
    """,
}


def passing(files, tests=2):
    body = "".join(f"def test_{number}(): pass\n" for number in range(tests))
    return {f"test_{number:02d}.py": body for number in range(files)}


TORCH = {
    "torch.py": (STANDINS / "torch.py").read_text(),
    "pytest.ini": "[pytest]\npythonpath = .\naddopts = --strict-markers\n",
}


def tally(project):
    """Source that notes a value in a file, and a function that reads the notes back."""
    path = project.base / "tally"
    path.touch()
    source = f"def note(value):\n    with open({str(path)!r}, 'a') as f: f.write(f'{{value}}\\n')\n"
    return source, lambda: path.read_text().splitlines()
