import ast
import os
from pathlib import Path

import pytest

from pytest_remotegpu import agent
from pytest_remotegpu.errors import UsageProblem
from pytest_remotegpu.links.bundle import logs_bundle, packed_agent
from pytest_remotegpu.packing import strip_source
from pytest_remotegpu.providers.base import Launch
from pytest_remotegpu.providers.vast import VastProvider, watchdog
from pytest_remotegpu.providers.vast.onstart import onstart_script

ROOMS = (VastProvider.variables_room, VastProvider.loader_room)


def test_the_packed_agent_fits():
    assert len(packed_agent()) < 30_000


def test_the_largest_orders_fit_in_a_request():
    with pytest.raises(UsageProblem, match="too long for the logs link"):  # noqa: PT012
        for size in range(9_000, 20_000, 100):
            loader, variables = logs_bundle({"args": os.urandom(size).hex()}, *ROOMS)
            script = onstart_script(Launch("label", 1e9, 1e9, None, loader), "https://host", 180)
            assert len(script) < 16_000
            assert script.isascii()
            assert sum(len(name) + len(value) for name, value in variables.items()) < 32_000
    assert size > 10_000


class Unannotate(ast.NodeTransformer):
    def visit_Expr(self, node):
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node):
        return None

    def visit_arg(self, node):
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node):
        node.returns = None
        return self.generic_visit(node)

    def visit_AnnAssign(self, node):
        return ast.Assign([node.target], node.value) if node.value else node


@pytest.mark.parametrize(
    "path",
    [*sorted(Path(agent.__file__).parent.rglob("[a-z]*.py")), Path(watchdog.__file__)],
    ids=lambda path: path.name,
)
def test_stripping_changes_no_code(path):
    source = path.read_text()
    before, after = (
        ast.dump(Unannotate().visit(ast.parse(text, feature_version=(3, 9))))
        for text in (source, strip_source(source))
    )
    assert source.isascii()
    assert after == before
