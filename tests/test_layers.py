"""Imports go one way."""

import ast
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
RUNTIME = ROOT / "packages/runtime"
ORDER = ["errors", "cache", "linker", "ir", "ops", "codegen", "simplify", "frontend"]
ORDER += [
    "controlflow",
    "streaming",
    "inplace",
    "partition",
    "schedules",
    "scheduler",
    "backend",
    "pipeline",
    "stages",
]
ORDER += ["variants", "checking", "compiler", "verification", "__init__", "dynamo", "cli"]
ORDER += ["__main__"]
# Besides each library's own frontend.
USERS = {"torch": [("dynamo",)], "onnx": []}


def module_parts(path):
    return path.relative_to(RUNTIME if RUNTIME in path.parents else ROOT).with_suffix("").parts


def imports(path):
    package = ".".join(module_parts(path)[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)


def test_a_folder_imports_only_from_those_before_it():
    for path in ROOT.glob("roulade/**/*.py"):
        own = path.relative_to(ROOT / "roulade").with_suffix("").parts
        for first, *rest in imports(path):
            if first == "roulade":
                folder = rest[0] if rest else "__init__"
                assert ORDER.index(folder) <= ORDER.index(own[0]), f"{path} imports {rest}"
            elif first in ("torch", "onnx"):
                allowed = [("frontend", first), *USERS[first]]
                assert own[:1] in allowed or own[:2] in allowed, f"{path} imports {first}"


def test_the_runtime_needs_numpy_alone():
    for path in RUNTIME.glob("roulade_runtime/*.py"):
        needed = {first for first, *_ in imports(path)} - sys.stdlib_module_names
        assert needed <= {"numpy", "roulade_runtime"}, f"{path} imports {needed}"


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions count too, and those that only a type checker follows."""
    paths = {
        ".".join(module_parts(path)).removesuffix(".__init__"): path
        for path in [*ROOT.glob("roulade/**/*.py"), *RUNTIME.glob("roulade_runtime/*.py")]
    }

    def module_of(parts):
        return next(filter(paths.get, (".".join(parts[:n]) for n in range(len(parts), 0, -1))), "")

    graph = {name: set(map(module_of, imports(path))) for name, path in paths.items()}
    assert "roulade.ir.sizes" in graph["roulade.ir.graph"]
    TopologicalSorter(graph).prepare()  # Raises an error that lists a circle.
