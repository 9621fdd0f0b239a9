"""Imports between the package's folders run one way, also those inside functions."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "brainscale"
# Each imports only from those before it.
LAYERS = [
    "errors",
    "runtime",
    "config",
    "recordings",
    "data",
    "kernels",
    "models",
    "evaluation",
    "inference",
    "training",
    "report",
    "launch",
    "commands",
    "cli",
]
# The public names come from all layers, and each layer that reads a format calls the migrations of it.
EXEMPT = {"__init__", "__main__", "migrations"}


def imports(path):
    """Yields the line and the layer of each import from the package."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *inside in (f"{start}{each.name}".split(".") for each in node.names):
                if package == "brainscale" and inside:
                    yield node.lineno, inside[0]


def test_imports_run_one_way():
    upward = []
    for path in sorted(PACKAGE.rglob("*.py")):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if layer not in EXEMPT:
            allowed = {*LAYERS[: LAYERS.index(layer) + 1], "migrations"}
            name = path.relative_to(PACKAGE)
            upward += [
                f"{name}:{line} imports {other}" for line, other in imports(path) if other not in allowed
            ]
    assert not upward, "\n".join(upward)
