"""After any edits, runs and changes of options, a kept machine looks like a fresh one."""

import os
import random
import shutil

import pytest

from pytest_remotegpu.agent.setup.changes import remove
from tests.agent.setup.machines import PIP, Host

RUNS = 10
# Each file's name comes from a pattern, so that only reading it shows that it is an input.
# As with make, an output that is not older than its source is taken to be up to date.
INSTALL = """sh pip.sh $(cat requirements.txt) {extra}
for each in *.cu; do test ! -f $each || cp -u $each ${{each%.cu}}.so; done"""
BUILDS = [
    None,
    "for each in gen/*.in; do test ! -f $each || cp -u $each ${each%.in}.py; done",
    "mkdir out && echo $MODE > out/mode && cat t?ble >> out/mode",
    "test -e mode || echo $MODE > mode; ! grep -qs 3 t?ble",
]
FILES = ["a.cu", "b.cu", "gen/a.in", "gen/b.in", "table", "lib/one.py", "lib/two.py", "data/x/y"]
# What tests do to a machine.
MESSES = [
    "echo 1 > golden.txt",
    "mkdir -p data/new; echo 1 > data/new/file",
    "echo 'value = -1' > lib/one.py",
    "rm -r gen out lib",
    "rm *.so gen/*.py",
    "for each in *.so gen/*.py out/mode mode; do echo spoilt >> $each; done",
    "chmod -R go= .",
    "mv data moved; ln -s moved data",
    "sh pip.sh stray==1 wanted==9",
    "mkdir -p ../cache/v; echo 1 > ../cache/v/value",
]
LOOK = """
find . -mindepth 1 -name __pycache__ -prune -o -printf '%p %y %m %l\n' | sort
grep -r --exclude-dir=__pycache__ --exclude=pip.sh '' . | sort
find ../cache -type f
python -c '
for name in "lib.one lib.two gen.a gen.b wanted extra stray".split():
    try:
        module = __import__(name, fromlist=["_"])
        print(name, getattr(module, "value", None), getattr(module, "version", None))
    except Exception:
        print(name, "is missing")'"""


class Day:
    """Its public methods are what a user does between two runs."""

    def __init__(self, folder, rng):
        self.folder, self.rng = folder, rng
        self.settings = {"own_environment": rng.random() < 0.5, "build": rng.choice(BUILDS)}
        self._write("pip.sh", PIP)
        self.change_requirements()
        self.change_with()
        for name in FILES:
            self._write(name, "value = 0\n")

    def _clear(self, name):
        path = self.folder / name
        for above in reversed(path.relative_to(self.folder).parents[:-1]):
            if (self.folder / above).is_symlink() or (self.folder / above).is_file():
                (self.folder / above).unlink()
        remove(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _write(self, name, text):
        self._clear(name).write_text(text)

    def edit(self):
        self._write(self.rng.choice(FILES), f"value = {self.rng.randrange(5)}\n")

    def restore_an_old_version(self):
        name = self.rng.choice(FILES)
        self._write(name, f"value = {self.rng.randrange(5)}\n")
        os.utime(self.folder / name, (0, 1_500_000_000))

    def delete(self):
        self._clear(self.rng.choice([*FILES, "gen", "lib", "data"]))

    def change_a_type(self):
        path = self._clear(self.rng.choice(["data", "data/x", "data/x/y"]))
        self.rng.choice([lambda: path.symlink_to("lib"), path.touch])()

    def change_a_mode(self):
        if (path := self.folder / self.rng.choice(FILES)).is_file():
            path.chmod(path.stat().st_mode ^ 0o111)

    def change_requirements(self):
        self._write("requirements.txt", self.rng.choice(["", "wanted==1", "wanted==2"]))

    def change_with(self):
        self.settings["install"] = INSTALL.format(extra=self.rng.choice(["", "extra==1"]))

    def change_build(self):
        self.settings["build"] = self.rng.choice(BUILDS)

    def change_env(self):
        self.settings["env"] = self.rng.choice([{}, {"MODE": "fast"}, {"MODE": "safe"}])


EDITS = [Day.edit] * 6 + [Day.delete, Day.restore_an_old_version, Day.change_a_type] * 2
CHANGES = [*EDITS, Day.change_a_mode, Day.change_requirements]
CHANGES += [Day.change_with, Day.change_build, Day.change_env]


def host_in(folder, keep):
    host = Host(folder, keep)
    # A stand-in, or pip would be put into each new environment.
    (host.site / "pip.py").write_text("print('pip')")
    return host


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 30))]
)
def test_a_kept_machine_looks_like_a_fresh_one(tmp_path, seed):
    rng = random.Random(seed)
    day, kept, story = Day(tmp_path / "project", rng), host_in(tmp_path / "kept", True), []
    for _ in range(RUNS):
        fresh = host_in(tmp_path / "fresh", False)
        looks = [
            host.set_up(day.folder, **day.settings) or host.shell(LOOK) for host in (kept, fresh)
        ]
        assert looks[0] == looks[1], story
        assert looks[0] == "build" or "./pip.sh f" in looks[0]
        shutil.rmtree(tmp_path / "fresh")
        for mess in rng.sample(MESSES, rng.randrange(3)):
            kept.shell(mess)
            story.append(mess)
        for change in rng.choices(CHANGES, k=rng.randrange(4)):
            change(day)
            story.append(change.__name__)
        story.append("run")
