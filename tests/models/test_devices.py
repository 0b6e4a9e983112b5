"""Devices, precision, and batches that overlap."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from lhotse_ext import ConfigError
from lhotse_ext.models import devices
from lhotse_ext.models.transfers import download, upload
from tests.support import CUDA


def test_devices():
    assert devices.choose_device("auto").type == ("cuda" if torch.cuda.is_available() else "cpu")
    for name, message in [("gpu", "not a device"), ("cuda:99", "torch sees")]:
        with pytest.raises(ConfigError, match=message):
            devices.choose_device(name)


def test_tensor_float_is_off_inside_and_restored_after():
    before = torch.backends.cudnn.conv.fp32_precision
    with devices._full_mantissa["cuda"]:
        with devices._full_mantissa["cuda"]:  # As when another thread comes and goes.
            pass
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


def test_work_on_the_cpu_leaves_the_gpus_settings_alone_and_inherited_ones_inherited():
    script = """
import torch
from lhotse_ext.models import devices
torch.backends.fp32_precision = "tf32"
with devices.exact_inference(torch.device("cpu")):
    print(torch.backends.cuda.matmul.fp32_precision)
with devices._full_mantissa["cuda"]:
    print(torch.backends.cuda.matmul.fp32_precision)
torch.backends.fp32_precision = "none"
print(torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [
        "tf32",
        "ieee",
        "none",
        "none",
    ]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_trainers_precision_settings_do_not_reach_the_models(device):
    a = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16), devices.exact_inference(a.device):
            assert (a @ a - a.double() @ a.double()).abs().max() < 1e-3
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_batches_shrink_until_they_fit_in_memory():
    sizes = []

    def run(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.cuda.OutOfMemoryError
        return [f"item {i}" for i in batch]

    assert devices.in_batches([9, 10, 8, 10, 9], 100, run) == [f"item {i}" for i in range(5)]
    assert sizes == [5, 2, 2, 1]


def test_batches_are_sorted_by_length_and_each_starts_before_the_last_is_read():
    events = []

    def read(batch):
        events.append(("read", batch))
        yield from batch

    def start(batch):
        events.append(("start", batch))
        return read(batch)

    assert devices.in_batches([3, 10, 5, 4, 3], 10, start) == list(range(5))
    first, second, third = [1], [2, 3], [0, 4]
    order = ["start", "start", "read", "start", "read", "read"]
    assert events == list(zip(order, [first, second, first, third, second, third], strict=True))


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_copies_that_are_under_way_together_keep_their_own_values(device):
    """Nothing waits until the end, so a missing dependency between streams or reused memory would show."""
    busy, waits = torch.ones((4096, 4096) if device == "cuda" else (2, 2), device=device), []
    for number in range(20):
        values = upload(np.full((512, 1024), number, np.float32), busy.device)
        waits.append(download((values + (busy @ busy)[0, 0] / len(busy))[:, ::2]))
    assert [np.unique(wait()).tolist() for wait in waits] == [[number + 1] for number in range(20)]
