"""The shape of the package's source."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import vmpool

ROOT = Path(vmpool.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(module):
    """The package's modules that `module` imports, at its top or inside a function."""
    path = SOURCES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{source}.{alias.name}" for alias in node.names):
                names.add(name if name in SOURCES or name == "vmpool._extension" else source)
    # Importing from another subpackage runs that one's `__init__` too.
    parents = {name.rpartition(".")[0] for name in names} - {"vmpool", package}
    return (names | parents) & SOURCES.keys()


def test_imports_form_no_circle():
    graph = {module: imports(module) for module in SOURCES}
    graph["vmpool._installation"] |= {"vmpool._torch", "vmpool._cupy"}  # Imported by name.
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises on a circle.
    assert order.index("vmpool._cupy.lazy") < order.index("vmpool._inherit") < order.index("vmpool")
