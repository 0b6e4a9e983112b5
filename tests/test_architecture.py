"""Imports run one way, and importing the packages loads no model library."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    "terminal",
    "errors",
    "files extras",
    "config",
    "audio text",
    "store",
    "faults",
    "corpora models",
    "extractors alignment datasets",
    "transcription",
    "analysis extraction exchange training",
    "segmentation reshaping",
    "cli __init__",
    "__main__",
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
LAZY = "snac whisper numba transformers tokenizers s3tokenizer pyarrow matplotlib distributed silero_vad peft"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_each_layer_imports_only_from_those_above_it():
    wrong = []
    for path in (ROOT / "lhotse_ext").rglob("*.py"):
        own = path.relative_to(ROOT / "lhotse_ext").parts[0].removesuffix(".py")
        used = {name[1] for name in imports(path) if name[0] == "lhotse_ext"} - {own}
        wrong += [f"{path} imports {name}" for name in used if LAYER_OF[name] >= LAYER_OF[own]]
    assert not wrong


@pytest.mark.parametrize("package", [ROOT / "lhotse_ext", ROOT / "samplers/lhotse_samplers"], ids=lambda p: p.name)
def test_no_modules_import_each_other_in_a_circle(package):
    """Imports inside functions count too. A name from a package is its submodule, or else its ``__init__``'s."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }

    def module_of(name):
        return ".".join(name if ".".join(name) in paths else name[:-1])

    graph = {module: set(map(module_of, imports(path))) & paths.keys() for module, path in paths.items()}
    assert any(graph.values())
    TopologicalSorter(graph).prepare()  # Its CycleError lists the circle.


@pytest.mark.parametrize(("folder", "package"), [("samplers", "lhotse_ext"), ("lhotse_ext/models", "lhotse")])
def test_independent_parts(folder, package):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths and not [path for path in paths if any(name[0] == package for name in imports(path))]


def test_importing_and_help_load_no_model_library():
    script = (
        "import sys, lhotse_samplers; from lhotse_ext.cli import main;"
        "[main([*name.split(), '--help'], standalone_mode=False) for name in ['', *main.commands]];"
        f"sys.exit(' '.join(set({LAZY.split()}) & set(sys.modules)) or 0)"
    )
    outcome = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert outcome.returncode == 0 and "extract" in outcome.stdout, outcome.stderr
