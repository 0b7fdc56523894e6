"""Static checks of the package's public surface, import graph and encapsulation."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import jaxvcm as vcm

PACKAGE_DIRECTORY = Path(vcm.__file__).parent
API_REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "api.md"
# Documented names of NamedTuple, os and IPython, which are public despite the underscore.
PUBLIC_UNDERSCORE_NAMES = {"_asdict", "_fields", "_make", "_replace", "_exit", "_repr_html_"}


@pytest.fixture(scope="module")
def syntax_trees():
    """The syntax tree of each module in the package, by qualified name."""
    trees = {}
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        trees[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_text(encoding="utf-8"))
    return trees


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC_UNDERSCORE_NAMES


def find_imported_names(tree):
    """Return the qualified name of every import, including those inside functions and TYPE_CHECKING blocks."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"Line {node.lineno} has a relative import, which this check cannot resolve."
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def find_import_cycle(syntax_trees):
    """Return the modules of one import cycle, or an empty list."""
    dependencies = {}
    for module_name, tree in syntax_trees.items():
        imported = {name if name in syntax_trees else name.rpartition(".")[0] for name in find_imported_names(tree)}
        dependencies[module_name] = imported & syntax_trees.keys()
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def find_external_private_names(tree):
    """Return the private names that a module imports, or accesses on other objects without defining them."""
    defined = set()
    accessed = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):  # includes members inherited from a base class
                defined.add(name)
            case ast.Attribute(attr=name):
                accessed.add(name)
    imported = {part for name in find_imported_names(tree) for part in name.split(".")}
    return sorted(filter(is_private, imported | (accessed - defined)))


def test_documented_classes_are_importable():
    text = API_REFERENCE_PATH.read_text(encoding="utf-8")
    namespace = vcm
    class_names = set()
    for level, name in re.findall(r"^(#{2,3}) `([\w.]+)", text, flags=re.MULTILINE):
        if level == "##":
            namespace = getattr(vcm, name.removeprefix("jaxvcm.")) if name.startswith("jaxvcm.") else vcm
        if name[0].isupper() and "." not in name:
            assert isinstance(getattr(namespace, name), type)
            assert name in namespace.__all__
            class_names.add(name)
    assert class_names >= {"Model", "Average", "Criterion", "TermTest", "CheckReport", "Family"}


def test_every_exported_name_resolves():
    for namespace in vcm, vcm.core:
        assert [name for name in namespace.__all__ if not hasattr(namespace, name)] == []


def test_package_has_no_import_cycle(syntax_trees):
    assert "jaxvcm.model" in syntax_trees
    assert find_import_cycle(syntax_trees) == []


def test_no_private_name_is_used_across_modules(syntax_trees):
    violations = {module_name: find_external_private_names(tree) for module_name, tree in syntax_trees.items()}
    assert {module_name: names for module_name, names in violations.items() if names} == {}


def test_cycle_check_detects_a_function_level_import():
    syntax_trees = {
        "package.first": ast.parse("from package import second"),
        "package.second": ast.parse("def load():\n    from package.first import value"),
    }
    assert set(find_import_cycle(syntax_trees)) == set(syntax_trees)


def test_private_name_check_detects_imports_and_attributes():
    tree = ast.parse("from package import _helper\nself._own = fit._design\nprint(self._own, row._asdict())")
    assert find_external_private_names(tree) == ["_design", "_helper"]
