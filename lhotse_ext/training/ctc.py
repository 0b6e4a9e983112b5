"""The CTC loss, from k2 where it is installed and else from torch.

This file needs only torch, from 1.13, so that it can be checked in an environment made for k2.
"""

import importlib.util
import logging
from collections.abc import Callable, Sequence

import torch

#: Takes log probabilities ``(batch, frames, classes)`` with the blank at 0, k2's supervision segments, and the
#: labels of each segment. Gives the sum of the segments' losses.
CtcLoss = Callable[[torch.Tensor, torch.Tensor, Sequence[list[int]]], torch.Tensor]

_NO_PRUNING = 1e4  # A transcript's lattice is small, and a narrower beam would change the loss.

_log = logging.getLogger(__name__)


def choose_ctc_loss() -> CtcLoss:
    """:func:`k2_ctc_loss` if k2 can be imported, else :func:`torch_ctc_loss`."""
    if importlib.util.find_spec("k2") is None:
        return torch_ctc_loss
    try:
        importlib.import_module("k2")
    except (ImportError, OSError) as error:
        _log.warning("Using torch's CTC loss, since k2 does not load. Is it built for this torch? (%s)", error)
        return torch_ctc_loss
    return k2_ctc_loss


def k2_ctc_loss(log_probs: torch.Tensor, segments: torch.Tensor, labels: Sequence[list[int]]) -> torch.Tensor:
    import k2

    graphs = k2.ctc_graph(list(labels), device=log_probs.device)
    return k2.ctc_loss(graphs, k2.DenseFsaVec(log_probs, segments), output_beam=_NO_PRUNING, reduction="sum")


def torch_ctc_loss(log_probs: torch.Tensor, segments: torch.Tensor, labels: Sequence[list[int]]) -> torch.Tensor:
    spans = [log_probs[row, start : start + frames] for row, start, frames in segments.tolist()]
    return torch.nn.functional.ctc_loss(
        torch.nn.utils.rnn.pad_sequence(spans),
        torch.tensor([label for row in labels for label in row], device=log_probs.device),
        segments[:, 2].long(),
        torch.tensor([len(row) for row in labels]),
        reduction="sum",
    )
