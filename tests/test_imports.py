"""Imports point one way, and torch's private names stay in one package."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import comet

PACKAGE = Path(comet.__file__).parent
BASE = {"_native", "errors", "internals", "optional", "sizes"}
CORE = {"codec", "rules", "planning"}
RUNTIME = CORE | {"offload", "devices", "capture", "runtime"}
MAY_IMPORT = {
    "codec": set(),
    "files": {"codec"},
    "rules": {"codec"},
    "planning": CORE,
    "offload": {"planning"},
    "devices": {"codec", "planning", "offload"},
    "capture": CORE | {"devices"},
    "runtime": RUNTIME,
    "measure": RUNTIME,
    "policies": {"codec", "planning", "measure"},
    "compiler": RUNTIME | {"measure"},
    "recompute": RUNTIME | {"measure"},
    "budget": RUNTIME | {"recompute"},
    "report": {"rules", "planning", "policies"},
    "training": RUNTIME | {"measure", "compiler", "policies", "recompute", "budget", "report"},
    "integrations": {"codec", "capture", "policies", "training"},
    "cli": {"codec", "files", "report", "training"},
}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "comet":
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in MODULES or node.module == "comet" else node.module


def test_each_layer_imports_only_from_those_below():
    for name, tree in MODULES.items():
        layer = [*name.split("."), ""][1]
        if layer not in ("", "__main__"):
            allowed = BASE | ({layer, *MAY_IMPORT[layer]} if layer not in BASE else set())
            assert {imported.split(".")[1] for imported in imports(tree)} <= allowed, name


def test_there_are_no_cycles():
    graph = {name: set(imports(tree)) for name, tree in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(MODULES)


def test_policies_see_neither_streams_nor_handles():
    used = {imported for name, tree in MODULES.items() if ".policies" in name for imported in imports(tree)}
    assert {
        name
        for name in used
        if name.startswith(("comet.planning", "comet.capture", "comet.runtime", "comet.codec"))
    } == {
        "comet.planning.sites",
        "comet.codec.bounds",
    }


def test_private_parts_of_torch_are_named_in_one_package():
    for name, tree in MODULES.items():
        for node in ast.walk(tree):
            if not name.startswith("comet.internals") and isinstance(node, ast.Attribute | ast.ImportFrom):
                path = ast.unparse(node).removeprefix("from ").split()[0].split(".")
                private = [part for part in path if part.startswith("_") and not part.startswith("__")]
                assert path[0] != "torch" or not private, (name, ast.unparse(node))
