"""The package's metadata agrees with its source."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from factories import REPOSITORY_ROOT

import simcse_st


def normalize_requirement(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def list_imported_packages(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    module_names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    module_names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in module_names}


def test_pyproject_declares_every_imported_package():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    extras = [requirements for name, requirements in project["optional-dependencies"].items() if name != "dev"]
    declared = {normalize_requirement(entry) for group in (project["dependencies"], *extras) for entry in group}
    imported = set().union(*map(list_imported_packages, (REPOSITORY_ROOT / "simcse_st").rglob("*.py")))
    distributions = packages_distributions()
    undeclared = {
        package
        for package in imported - sys.stdlib_module_names - {"simcse_st"}
        if declared.isdisjoint(map(normalize_requirement, distributions.get(package, [package])))
    }
    assert "tokenizers" in imported
    assert not undeclared


def test_package_reexports_every_public_name_for_type_checkers():
    nodes = ast.walk(ast.parse((REPOSITORY_ROOT / "simcse_st/__init__.py").read_bytes()))
    reexports = {node.asname for node in nodes if isinstance(node, ast.alias) and node.asname}
    assert reexports == set(simcse_st.__all__)
    assert (REPOSITORY_ROOT / "simcse_st/py.typed").is_file()
