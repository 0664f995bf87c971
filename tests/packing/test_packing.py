"""The packer must change a program's size and nothing else."""

import ast
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from pytest_remotegpu.packing import minify, strip_source

PACKAGE = Path(__file__).parents[2] / "pytest_remotegpu"
SHIPPED = sorted(
    path
    for folder in ("agent", "protocol", "scheduling")
    for path in (PACKAGE / folder).rglob("*.py")
)
LIBRARY = '''
    """A docstring."""
    from __future__ import annotations
    import json
    import os.path
    from dataclasses import dataclass
    from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypedDict, cast
    if TYPE_CHECKING:
        from nowhere import Missing
    LIMIT = 3
    NEVER_READ = json.dumps("unused constant")
    class Base(TypedDict):
        t: str
    class Message(Base):
        size: Missing
    class Pair(NamedTuple):
        left: int
        right: int = LIMIT
    @dataclass
    class Box:
        kinds: ClassVar[list[str]] = []
        value: int = 1
        def doubled(self, factor: int = 2) -> int:
            return self.value * factor
        def never_called(self) -> str:
            return "unused method"
    def describe(pair: Pair, *, width: int = 4) -> str:
        total: int
        total = sum(each for each in pair)
        def inner(a):
            return [a + total + b for b in range(LIMIT)]
        try:
            int("x")
        except ValueError as error:
            kind = type(error).__name__
        message = cast("Missing", Message(t="it's", size=total))
        return f"{message['t']!r:>{width}} {{x}} {inner(1)} {kind} {os.path.basename('a/b')}"
    class Plugin:
        def pytest_hook(self, session, config):
            self.inside, self.outside, self.by_string = session, config, 0
            return self.difference() + getattr(self, "by_string")
        def difference(self):
            return self.inside - self.outside
    class Parent:
        def greet(self):
            return self.word
    class Child(Parent):
        def __init__(self):
            self.word = "inherited"
'''
PROGRAM = """
    from .library import Box, Child, Pair, Plugin, describe
    from . import library
    def main():
        job = {"fast": False, "name": "x"}
        if job["fast"] and len(job):
            from .unneeded import never
        print("slow" if not job["fast"] or job["other"] else "unused branch")
        if print("an effect") and job["name"] == "y":
            print("never")
        plugin = Plugin()
        id = plugin.pytest_hook(**{"session": 3, "config": 1})
        print(plugin.outside, Child().greet(), library.Base(t="through its module"))
        print(describe(Pair(1), width=9), Box(4).doubled(), Box(), id, (lambda b: b + id)(1))
"""


def output_of(folder, modules):
    (folder / "package").mkdir(parents=True)
    for name, text in modules.items():
        (folder / "package" / name).write_text(text)
    command = [sys.executable, "-c", "from package.program import main; main()"]
    # A class's name shows in its repr, and is the one thing that may differ.
    words = subprocess.check_output(command, cwd=folder, text=True).split()
    return [word[word.find("(value") :] if "(value" in word else word for word in words]


def test_a_minified_program_does_the_same(tmp_path):
    sources = {"library.py": textwrap.dedent(LIBRARY), "program.py": textwrap.dedent(PROGRAM)}
    sources["unneeded.py"] = "def never(): pass"
    expected, known = output_of(tmp_path / "plain", sources), {"job": {"fast": False, "name": "x"}}
    packed = minify(tmp_path / "plain/package", ["program.py"], ["main"], known)
    assert output_of(tmp_path / "packed", packed) == expected
    assert list(packed) == ["library.py", "program.py"]
    names = ("json", "TypedDict", "nowhere", "describe", "total", "inside", "difference")
    for gone in ("docstring", "unused", *names):
        assert gone not in "".join(packed.values())


def test_stripping_keeps_every_name():
    source = 'def keeps(its: int) -> str:\n    """Gone."""\n    names: str = "\u00e9"  # Gone.\n'
    assert strip_source(source) == "def keeps(its):names='\u00e9'"


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_what_machines_run_is_ascii_and_python_39(path):
    source = path.read_text()
    assert source.isascii()
    ast.parse(source, feature_version=(3, 9))


def test_the_daemon_needs_only_the_standard_library(tmp_path):
    for path in SHIPPED:
        copy = tmp_path / "shipped" / path.relative_to(PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(path.read_text())
    folders = ("daemon", "setup")
    names = [f"{path.parent.name}.{path.stem}" for path in SHIPPED if path.parent.name in folders]
    code = "\n".join(f"import shipped.agent.{name}" for name in names)
    assert subprocess.call([sys.executable, "-S", "-c", code], cwd=tmp_path) == 0
