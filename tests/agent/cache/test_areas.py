"""Which change takes a tool's cache away."""

from types import SimpleNamespace

import pytest

from pytest_remotegpu.agent.cache import areas

PROJECT = {"ops.py": "", "kernel.cu": "", "test_a.py": "", "test_b.py": "from test_c import N"}
ALL = {"triton", "inductor", "jax", "cupy", "numba", "driver"}


def keys(folder, files, image="one", capability=8.9, driver="570", env=()):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    health = SimpleNamespace(gpus={"0": ["GPU", 1, capability]}, driver=driver)
    job = {"env": dict(env), "secrets": [], "install": None, "python": None}
    machine = SimpleNamespace(job=job, health=health, home=str(folder))
    found = areas.compile_areas(machine, {"image": image}, areas.Sources(str(folder)))
    return {area.name: area.key for area in found}


@pytest.mark.parametrize(
    ("has", "edit", "setting", "cold"),
    [
        ({}, {"test_a.py": "#", "README.md": "#"}, {"env": {"SEED": "1"}}, set()),
        ({}, {"ops.py": "#"}, {}, {"numba"}),
        ({}, {"test_c.py": "N = 1"}, {}, {"numba"}),
        ({}, {"kernel.cu": "//"}, {}, {"inductor", "cupy", "numba"}),
        ({}, {"new.cuh": ""}, {}, {"inductor", "cupy", "numba"}),
        ({"op.py": "@torch.library.custom_op"}, {"ops.py": "#"}, {}, {"inductor", "numba"}),
        ({"test_a.py": "custom_op"}, {"test_a.py": "custom_op #"}, {}, {"inductor", "numba"}),
        ({"raw.py": "'#include <made.h>'"}, {"ops.py": "#"}, {}, {"cupy", "numba"}),
        ({}, {}, {"driver": "580"}, {"driver"}),
        ({}, {}, {"image": "two"}, ALL),
        ({}, {}, {"capability": 9.0}, ALL),
        ({}, {}, {"env": {"XLA_FLAGS": "-x"}}, ALL),
    ],
)
def test_keys(tmp_path, has, edit, setting, cold):
    before = keys(tmp_path / "a", {**PROJECT, **has})
    after = keys(tmp_path / "b", {**PROJECT, **has, **edit}, **setting)
    assert {name for name in ALL if before[name] != after[name]} == cold


def test_a_tool_whose_folder_the_user_sets_is_left_alone(tmp_path):
    assert keys(tmp_path / "a", {}, env={"TRITON_CACHE_DIR": "/x"}).keys() == ALL - {"triton"}
