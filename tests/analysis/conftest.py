import pytest
import torch

from lhotse_ext.analysis import analyze
from tests.analysis import kit


@pytest.fixture
def items():
    return kit.pt_items()


@pytest.fixture
def drafts():
    return kit.drafts()


@pytest.fixture
def analyze_items(tmp_path):
    def run(items, **options):
        (tmp_path / "list.pt").unlink(missing_ok=True)
        torch.save(items, tmp_path / "list.pt")
        return analyze(tmp_path / "list.pt", **options)

    return run
