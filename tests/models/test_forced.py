"""Choosing the heads whose attention gives word times."""

import torch

from lhotse_ext.models.whisper.forced import _merits


def test_a_soft_head_that_steps_forward_beats_sharp_ones_that_do_not():
    frames, forward = torch.arange(1000), 3 * torch.arange(200)
    scattered = torch.randperm(1000, generator=torch.Generator().manual_seed(0))[:200]
    soft = (-(frames - forward[:, None]).abs() / 4).softmax(1)
    jumping, stuck, backward = (torch.eye(1000)[peaks] for peaks in (scattered, forward * 0, forward.flip(0)))
    merits = _merits(torch.stack([soft, jumping, stuck, backward]))
    assert merits[0] > 5 * merits[1:].max() and merits.min() > 0
