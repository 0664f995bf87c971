import pytest

from tests.differential.compare import differences

# Seeds from 100 on have each shown a fault once.
SEEDS = [
    *range(16),
    129,
    225,
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(16, 100)),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_project_ends_as_in_plain_pytest(seed, tmp_path):
    _, found = differences(seed, tmp_path / "run")
    assert not found, "\n".join(found[0])
