"""Makes a small project from a seed."""

import itertools
import json
import random
import shlex
from dataclasses import dataclass, field

from tests.differential import parts

_IMPORTS = "import os, sys, unittest, warnings\nimport pytest\nimport shared\n"
_SHARED = "NAMES, REPORTS, RAN = [], [], {}\n"
_INI = "[pytest]\npythonpath = .\nmarkers =\n    slow\n    xdist_group\n"
# Plain pytest could not go on after a crash, so there it is an ordinary failure.
CRASH_VARIABLE = "REALLY_CRASH"


@dataclass
class Generated:
    files: dict = field(default_factory=dict)
    args: list = field(default_factory=list)
    traits: set = field(default_factory=set)
    # The arguments that give it several workers.
    split: list = field(default_factory=list)


def generate(seed):
    rng, made, numbers = random.Random(seed), Generated(), itertools.count()
    crashes = rng.random() < 0.1
    # Or nearly every project would be red, and a false green could not show.
    is_calm = rng.random() < 0.5

    def pick(table):
        usable = {
            name: part.weight * (0.15 if is_calm and ("fail" in name or part.traits) else 1)
            for name, part in table.items()
            if not (crashes and ("session" in part.traits or "stops" in part.traits))
        }
        if not usable:
            return "", ""
        (name,) = rng.choices(list(usable), list(usable.values()))
        made.traits.update(table[name].traits.split())
        return name, table[name].source

    def fixture(autouse):
        (name, body), scope, number = pick(parts.FIXTURES), rng.choice(parts.SCOPES), next(numbers)
        cases = ", params=[1, 2]" * (name == "has cases")
        made.traits.update(["reorders"] if cases else [])
        head = f"@pytest.fixture(scope={scope!r}, autouse={autouse}{cases})"
        return f"fixture_{number}", f"{head}\ndef fixture_{number}(): {body}"

    conftest, fixtures = [], []
    for _ in range(rng.choice([0, 0, 1, 2])):
        name, source = fixture(rng.random() < 0.3)
        fixtures.append(name)
        conftest.append(source)
    conftest += [pick(table)[1] for table in parts.HOOKS.values() if rng.random() < 0.17]
    names = [f"test_{number}.py" for number in range(rng.choice([2, 2, 3, 4]))]
    if rng.random() < 0.3:
        # pytest collects a folder's entries by name, so this one comes last.
        names.append(f"u/test_{rng.choice([0, 8, 9])}.py")
        made.traits.add("stops")
        made.files["u/conftest.py"] = _IMPORTS + fixture(True)[1] * (rng.random() < 0.5)
    for name in names:
        body = [pick(parts.AT_IMPORT)[1].format(n=next(numbers))] if rng.random() < 0.3 else []
        for _ in range(rng.choice([0, 1, 2, 3, 5])):
            number, chance = next(numbers), rng.random()
            if fixtures and chance < 0.3:
                body.append(f"def test_{number}({rng.choice(fixtures)}): pass")
            elif crashes and chance > 0.75:
                made.traits.add("crashes")
                death = f"assert os.environ.get({CRASH_VARIABLE!r}); {rng.choice(parts.CRASHES)}"
                body.append(f"def test_{number}(): {death}")
            else:
                body.append(pick(parts.TESTS)[1].format(n=number))
        made.files[name] = _IMPORTS + "\n".join(body) + "\n"
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        made.args += shlex.split(pick(parts.OPTIONS)[1])
    failed = [f"{name}::test_{rng.randrange(12)}" for name in names for _ in range(3)]
    made.split = rng.choice([["--remote-gpu-shards=2"], ["--remote-gpu-shards=1", "-n2"]])
    made.files |= {
        "conftest.py": _IMPORTS + "\n".join(conftest) + "\n",
        "shared.py": f"{_SHARED}IS_REORDERED = {'reorders' in made.traits}\n",
        "pytest.ini": _INI,
        "cases.list": "inner_passes.py" + " inner_fails.py" * (rng.random() < 0.5),
        "inner_passes.py": "def test_inner(): pass\n",
        "inner_fails.py": "def test_inner_too(): assert 0\n",
        ".pytest_cache/v/cache/lastfailed": json.dumps(dict.fromkeys(failed, True)),
    }
    return made
