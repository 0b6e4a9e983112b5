"""Giving every epoch the same number of batches, for trainers that ask for a loader's length only once.

A few trial epochs settle the number. Splitting a batch never breaks a limit, so an epoch with fewer batches
is brought up to it, and an epoch with more is planned again in another order.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from lhotse_samplers.batches import Batches
from lhotse_samplers.budget import Measure
from lhotse_samplers.position import Settings
from lhotse_samplers.steps import is_unfilled, split_evenly

TRIAL_EPOCHS = 4
ATTEMPTS = 24


def kept_batches(plan: Batches, settings: Settings, measure: Measure) -> Batches:
    """Return the plan without the unfilled last batch that ``drop_last`` leaves out."""
    if settings.drop_last and len(plan) and is_unfilled(plan.batch(len(plan) - 1), settings.budget, measure):
        return plan.between(0, len(plan) - 1)
    return plan


def fit(attempts: Iterable[Batches], count: int, settings: Settings, measure: Measure) -> Batches:
    """Return the first of these plans that can be split into ``count`` batches, so split.

    With ``drop_last`` one more batch follows them, which may be empty: the one to leave out.
    """
    for plan in attempts:
        kept = kept_batches(plan, settings, measure)
        if len(kept) <= count <= len(kept.items):
            sizes = split_evenly(kept.sizes.tolist(), count)
            break
    else:
        sizes = kept.sizes.tolist()
        warnings.warn(
            f"This epoch of the mixture makes {len(sizes)} batches, and cannot be given the constant number of "
            f"{count}. Raise the limits so that a batch holds several cuts, or weight the mixture by='cuts'.",
            stacklevel=2,
        )
    if settings.drop_last:
        sizes.append(len(plan.items) - len(kept.items))
    return Batches.of_sizes(plan.items, sizes)
