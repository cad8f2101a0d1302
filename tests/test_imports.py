"""Imports flow one way."""

import ast
import graphlib
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]


def module_name(path):
    return ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__")


TREES = {
    module_name(path): ast.parse(path.read_bytes())
    for path in (REPOSITORY / "megatron_xent").rglob("*.py")
}


def imported_by(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape these tests"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


@pytest.mark.parametrize(
    ("package", "importers"),
    [
        ("triton", ["kernels"]),
        ("megatron", ["mcore"]),
        ("transformer_engine", []),
        ("unittest", []),
        ("traceback", []),
        ("scripts", []),
        ("tests", []),
        ("megatron_xent.kernels.gpu", ["kernels"]),
        ("megatron_xent.kernels.reference", ["kernels"]),
        ("megatron_xent.mcore", ["mcore", "frameworks", "__main__", "_self_check"]),
        ("megatron_xent.compat", ["compat", "frameworks"]),
        ("megatron_xent.frameworks", ["frameworks"]),
    ],
)
def test_who_may_import(package, importers):
    found = {
        name.removeprefix("megatron_xent.").split(".")[0]
        for name, tree in TREES.items()
        if any(is_within(imported, package) for imported in imported_by(ast.walk(tree)))
    }
    assert found == set(importers)


LAYERS = ["kernels", "_inputs", "_plan", "_lazy", "_backward", "_terms", "_engine", "_losses"]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = {
        "_torch_private",
        *LAYERS[: LAYERS.index(layer) + 1],
        *(["_targets"] if layer == "_losses" else []),
    }
    for name, tree in TREES.items():
        if is_within(name, f"megatron_xent.{layer}"):
            ours = (it for it in imported_by(ast.walk(tree)) if is_within(it, "megatron_xent"))
            assert {f"{it}.".split(".")[1] for it in ours} <= allowed, name


def public_names(module):
    for node in TREES[module].body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return set(ast.literal_eval(node.value))


def test_a_frameworks_switch_uses_only_public_names():
    public = {f"megatron_xent{it}" for it in ("", ".compat", ".mcore", ".patching")}
    switches = [name for name in TREES if is_within(name, "megatron_xent.frameworks")]
    nodes = [(name, node) for name in switches for node in ast.walk(TREES[name])]
    for name, node in nodes:
        if isinstance(node, ast.Import):  # whose attributes would go unchecked
            assert not any(is_within(it.name, "megatron_xent") for it in node.names), name
        elif isinstance(node, ast.ImportFrom) and node.module in public:
            assert {it.name for it in node.names} <= public_names(node.module), name
        elif isinstance(node, ast.ImportFrom) and is_within(node.module, "megatron_xent"):
            assert node.module in switches, name


def test_there_is_no_cycle():
    graph = {name: set(imported_by(ast.walk(tree))) for name, tree in TREES.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_no_test_module_imports_another():
    """What they share belongs in tests/support, which imports none of them either."""
    paths = {module_name(path): path for path in (REPOSITORY / "tests").rglob("*.py")}
    test_modules = {name for name, path in paths.items() if path.name.startswith("test_")}
    for name, path in paths.items():
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        imported = set(imported_by(nodes))
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                imported.update(f"{node.module}.{alias.name}" for alias in node.names)
        assert not imported & test_modules, name
