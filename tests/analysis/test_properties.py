"""Whatever an item holds, every form of the report is written, and the clean copy has no error."""

import json
import math
import random

import pytest
import torch

from lhotse_ext.analysis import analyze

ODD_VALUES = [
    None, True, 0, -1, 1e300, math.nan, math.inf, 10**30, "", "x" * 5000, b"bytes", {}, {"a": 1}, [], [[]], [None],
    [{}], [10**30], ["a", 1], [1.5] * 7, (1, 2, 3), [[0.5, 1.5]],
    torch.tensor(3), torch.tensor(math.nan), torch.zeros(0, 1280), torch.zeros(5, 0), torch.ones(14, dtype=torch.bool),
    torch.ones(3, 1280, dtype=torch.complex64), torch.full((3, 1280), 1e300, dtype=torch.float64),
    torch.full((3, 1280), math.nan, dtype=torch.bfloat16), torch.full((7,), 2**63 - 1), torch.full((7,), -(2**63)),
    torch.arange(14, dtype=torch.uint8), torch.arange(3), torch.eye(3).to_sparse(), torch.empty(7, device="meta"),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:Validating sparse")
@pytest.mark.parametrize("seed", range(2))
def test_odd_values_anywhere(items, analyze_items, tmp_path, seed):
    choices = random.Random(seed)
    odd = []
    for value in ODD_VALUES:
        for key in ["id", *items[0]]:
            odd.append(items[0] | {key: value})
        for key in items[0]["word_alignments"][0]:
            *words, last = items[0]["word_alignments"]
            odd.append(items[0] | {"word_alignments": [*words, last | {key: value}]})
    choices.shuffle(odd)  # The first items are shown in detail.

    report = analyze_items(odd, write_clean=tmp_path / "clean.pt")
    report.write_json(tmp_path / "report.json")
    report.write_html(tmp_path / "report.html")
    assert "NOT READY" in str(report) and not json.loads((tmp_path / "report.json").read_text())["ready"]
    clean = analyze(tmp_path / "clean.pt")
    assert clean.ready and 0 < clean.samples < len(odd)
