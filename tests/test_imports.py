"""Imports point one way, as docs/architecture.md draws them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "src/nanbench"
TOOL = ["errors", "files", "tensor_files", "torch_compat", "precision", "tracing", "remedies", "findings", "capture"]
TOOL += ["diagnosis", "detectors", "monitor", "explain"]
# From the bottom. Parts on one line may not import each other, but for `config` and `records`.
BENCH = [
    "home locks progress",
    "privacy",
    "corpora",
    "seeds",
    "config records",
    "claims",
    "scoring",
    "models",
    "data",
    "runtime",
]
BENCH += ["training analysis", "report", "measuring workflow"]
LAYERS = [
    *([name] for name in TOOL),
    *([f"bench.{name}" for name in line.split()] for line in BENCH),
    ["commands"],
    ["cli"],
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.name.startswith("__")]


def part_of(module):
    """`module` is a dotted name under nanbench."""
    return ".".join(module.split(".")[: 2 if module.startswith("bench.") else 1])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def edges():
    for path in FILES:
        own = part_of(".".join(path.relative_to(PACKAGE).with_suffix("").parts))
        yield from ((own, name, path) for name in imports(path) if name != "nanbench.__version__")


def test_each_part_imports_only_from_below():
    inner = [(own, part_of(name[9:]), path) for own, name, path in edges() if name.startswith("nanbench.")]
    upward = [edge for edge in inner if edge[0] != edge[1] and HEIGHT[edge[1]] >= HEIGHT[edge[0]]]
    assert [edge for edge in upward if set(edge[:2]) != {"bench.config", "bench.records"}] == []
    assert {own for own, _, _ in edges()} == set(HEIGHT)


def test_the_tool_imports_only_torch_and_the_standard_library():
    outside = {(own, name.partition(".")[0]) for own, name, _ in edges() if own in TOOL}
    assert {library for _, library in outside} - sys.stdlib_module_names == {"torch", "nanbench"}
    assert not {("errors", "torch"), ("files", "torch")} & outside


def test_the_tool_and_the_commands_parse_as_python_3_10():
    for path in PACKAGE.rglob("*.py"):
        if "bench" not in path.relative_to(PACKAGE).parts or path.name == "catalogue.py":
            assert ast.parse(path.read_text(), path, feature_version=(3, 10))


@pytest.mark.parametrize("suite", ["quick", "paper"])
def test_planning_a_suite_loads_neither_a_model_nor_torch(suite):
    plan = (
        f"import sys; from nanbench.bench.workflow.plan import Plan; Plan({{'suite': {suite!r}}}); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", plan], capture_output=True, text=True, check=True).stdout.split()
    assert "nanbench.bench.config.run_spec" in loaded and not {"torch", "nanbench.bench.models"} & set(loaded)
