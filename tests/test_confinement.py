import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_remotegpu import confinement
from pytest_remotegpu.errors import UsageError
from pytest_remotegpu.project.metadata import Project


@pytest.mark.parametrize(
    ("target", "stays"),
    [
        ("file", True),
        ("../other/not-built-yet", True),
        ("..", True),
        ("../..", False),
        ("/etc", False),
        ("../other/../../x", False),
        ("../.git/config", False),
        ("../.GIT", False),
    ],
)
def test_which_links_stay(tmp_path, target, stays):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/link").symlink_to(target)
    assert confinement.remove_links_out(tmp_path) == ([] if stays else ["sub/link"])
    assert (tmp_path / "sub/link").is_symlink() == stays


PATHS = st.lists(st.sampled_from(["..", "..", ".", "d", "a", "b"]), min_size=1, max_size=4)


@given(st.dictionaries(st.sampled_from(["a", "b", "d/a", "d/b", "d/d/a"]), PATHS.map("/".join)))
def test_no_chain_of_the_remaining_links_leads_out(tmp_path_factory, links):
    tree = tmp_path_factory.mktemp("tree").resolve()
    (tree / "d/d").mkdir(parents=True)
    for name, target in links.items():
        (tree / name).symlink_to(target)
    confinement.remove_links_out(tree)
    assert all(Path(os.path.realpath(tree / name)).is_relative_to(tree) for name in links)


@pytest.mark.parametrize("named", ["../outside", ".git/config", "{base}/outside"])
def test_a_confined_project_cannot_name_other_files(project, monkeypatch, named):
    monkeypatch.setattr(confinement, "_allowed", [])
    project.write({"../outside": "marker", ".git/config": "marker", "own.txt": "six"})
    project.write({"requirements.txt": f"-r {named.format(base=project.base)}"})
    assert "marker" in Project(project.path).listed_in("requirements.txt")
    confinement.confine(project.path)
    assert list(Project(project.path).listed_in("own.txt")) == ["six"]
    with pytest.raises(UsageError, match="not one of its files"):
        list(Project(project.path).listed_in("requirements.txt"))
