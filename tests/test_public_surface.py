"""What is promised for good is listed in ``public_surface.txt``, so that it changes only on purpose.

Run as a script, this prints the file anew. Taking anything out of it breaks users' programs.
"""

import ast
import dataclasses
import importlib
import inspect
import textwrap
from pathlib import Path

import click
import pytest

from lhotse_ext.cli import main

ROOT = Path(__file__).parents[1]
OURS = ("lhotse_ext", "lhotse_samplers")
#: Users get these from public functions, without importing them.
RETURNED = [
    "lhotse_ext.datasets.batching.Batch",
    "lhotse_ext.datasets.orpheus.OrpheusSequence",
    "lhotse_ext.exchange.outcome.Outcome",
]


def public_names():
    """Each package's ``__all__``, and what the recipes import."""
    adapters = ROOT.glob("samplers/*/trainers/*.py")
    for path in [*ROOT.glob("lhotse_ext/**/__init__.py"), *ROOT.glob("samplers/*/__init__.py"), *adapters]:
        package = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        package = package.removeprefix("samplers.").removesuffix(".__init__")
        yield from (f"{package}.{name}" for name in getattr(importlib.import_module(package), "__all__", ()))
    for path in ROOT.glob("recipes/*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(OURS):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
    yield from RETURNED


def parameters(function):
    """Such as ``(cuts, *, seed=)``, where ``=`` marks a default."""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("Ellipsis", "")


def members(cls):
    """The methods and attributes that our own classes give ``cls``. Dataclass fields show as its parameters."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith(OURS):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    names -= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted(name for name in names if not name.startswith("_")):
        yield name + (parameters(member) if inspect.isroutine(member := getattr(cls, name, None)) else "")


def python_surface():
    first_names = {}
    for name in sorted(set(public_names()), key=lambda name: (name.count("."), name)):
        module, _, attribute = name.rpartition(".")
        value = getattr(importlib.import_module(module), attribute)
        if first_names.setdefault(id(value), name) != name:
            yield f"{name} = {first_names[id(value)]}"
            continue
        is_class = inspect.isclass(value)
        has_signature = inspect.isfunction(value.__init__ if is_class else value)
        yield name + (parameters(value) if has_signature else "")
        if is_class and (own := list(members(value))):
            yield "    " + " ".join(own)


def command_surface(name, command):
    words = [name]
    for each in command.params:
        words += (
            [each.name.upper()] if isinstance(each, click.Argument) else ["/".join(each.opts + each.secondary_opts)]
        )
    yield " ".join(words)
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from command_surface(f"{name} {word}", subcommand)


def surface():
    lines = [*python_surface(), *command_surface("lhotse-ext", main)]
    return [
        part for line in lines for part in textwrap.wrap(line, 120, subsequent_indent=8 * " ", break_on_hyphens=False)
    ]


def test_the_public_surface_is_as_pinned():
    pytest.importorskip("lightning")  # The adapters import their frameworks.
    assert surface() == Path(__file__).with_name("public_surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
