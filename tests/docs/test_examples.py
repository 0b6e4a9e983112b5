"""Every Python example in the manual runs as written. A page's blocks run in order and share their variables.

An example brings its own imports. The files that it may read are listed in ``inputs.py``.
"""

import ast
import inspect
import re
from contextlib import ExitStack

import pytest

from tests.docs.claims import CLAIMS
from tests.docs.inputs import provide, write_stand_ins
from tests.docs.pages import ROOT, blocks, pages_with

#: A comment that gives its expression's shape, as in ``cut.load_snac()  # int16 (frames, 7)``.
SHAPE = re.compile(r"  # (?:(?P<dtype>(?:float|int)\d+) )?\((?P<sizes>\w+(?:, \w+)*),?\)")


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory, snac_checkpoint):
    return write_stand_ins(tmp_path_factory.mktemp("stand-ins"), snac_checkpoint())


def execute(page, code, variables):
    """Run ``code`` statement by statement, and hold each expression to the shape in its comment."""
    lines, file = code.splitlines(), str(ROOT / page)
    for statement in ast.parse(code, file).body:
        if isinstance(statement, ast.Expr) and (claim := SHAPE.search(lines[statement.end_lineno - 1])):
            array = eval(compile(ast.Expression(statement.value), file, "eval"), variables)
            assert claim["dtype"] in (None, str(array.dtype).removeprefix("torch.")), claim[0]
            for stated, size in zip(claim["sizes"].split(", "), array.shape, strict=True):
                assert not stated.isdecimal() or int(stated) == size, claim[0]
        else:
            exec(compile(ast.Module([statement], []), file, "exec"), variables)


@pytest.mark.parametrize("page", sorted({*pages_with("python"), *CLAIMS}))
def test_examples_run(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, variables = blocks(page, "python"), {"__name__": "__main__"}
    with ExitStack() as stack:
        provide("".join(example.text for example in examples), stand_ins, stack)
        for example in examples:
            execute(page, "\n" * example.offset + example.text, variables)  # A traceback gives the page's own line.
    if check := CLAIMS.get(page):
        check(*(variables[name] for name in inspect.signature(check).parameters))


@pytest.mark.parametrize("comment", ["int16 (frames, 15)", "float16 (frames, 7)", "(frames,)"])
def test_a_wrong_shape_in_a_comment_fails(comment):
    code = "import numpy\nnumpy.zeros((3, 7), 'int16')  # "
    execute("README.md", code + "int16 (frames, 7)", {})
    with pytest.raises((AssertionError, ValueError)):
        execute("README.md", code + comment, {})
