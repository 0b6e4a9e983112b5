"""The two samplers and their options."""

from __future__ import annotations

from collections.abc import Mapping

from lhotse_samplers.base import PlannedSampler
from lhotse_samplers.mixture import Cuts, Mixture


class SingleCutSampler(PlannedSampler):
    """Yields one :class:`~lhotse.CutSet` for each batch of this rank.

    Every cut comes once an epoch, and every rank gets the same number of batches. All limits that are
    given hold. A cut that alone breaks one forms its own batch, with a warning. A sampler without limits
    takes them from the state that it loads, or else yields all cuts as one batch, with a warning.

    Example::

        sampler = SingleCutSampler(cuts, max_duration=600, shuffle=True)
        loader = ResumableDataLoader(dataset, sampler=sampler, num_workers=2)
        for epoch in range(10):
            sampler.set_epoch(epoch)
            for batch in loader:
                ...

    :param cuts: a CutSet, the path of a manifest or a :class:`Mixture`. Eager CutSets, JSON Lines files and
        chains of them are indexed; any other lazy CutSet is streamed.
    :param max_duration: the most seconds in a batch.
    :param max_frames: the most frames of ``cut.features`` in a batch, or the most for each named
        field, as in ``{"snac": 7000}``.
    :param max_samples: the most audio samples in a batch.
    :param max_tokens: the most ``cut.num_tokens`` in a batch.
    :param max_cuts: the most cuts in a batch.
    :param strict: limit the padded size, count x longest. If False, limit the plain sum.
    :param quadratic_duration: count a cut of ``d`` seconds as ``d + d**2 / quadratic_duration``.
    :param shuffle: draw a new order for each epoch, from ``seed`` and the epoch.
    :param group_by_length: batch cuts of similar length together. By default as ``shuffle``.
    :param buffer_size: how many cuts are grouped at a time. More gives less padding, fewer gives more
        varied batches. By default chosen from the data, and 20,000 for a stream.
    :param drop_last: leave out an unfilled last batch, and last batches too few to go round the ranks.
    :param seed: the same on every rank.
    :param world_size: the number of ranks. By default the launcher's, which is looked up when it is needed.
    :param rank: this process's rank. By default the launcher's. Processes that are given the same rank get
        the same batches, as tensor parallelism needs.
    :param pack: make each batch one row, filled as near to ``max_tokens`` (or another limit on length) as can
        be. Limits then hold for the plain sum, and cuts are not grouped by length.
    :param constant_length: give every epoch the same number of steps, by splitting a few batches.
    """

    def __init__(
        self,
        cuts: Cuts | Mixture,
        *,
        max_duration: float | None = None,
        max_frames: int | Mapping[str, int] | None = None,
        max_samples: int | None = None,
        max_tokens: int | None = None,
        max_cuts: int | None = None,
        strict: bool = True,
        quadratic_duration: float | None = None,
        shuffle: bool = False,
        group_by_length: bool | None = None,
        buffer_size: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
        world_size: int | None = None,
        rank: int | None = None,
        pack: bool = False,
        constant_length: bool = False,
    ) -> None:
        limits = {
            "max_duration": max_duration,
            "max_frames": max_frames,
            "max_samples": max_samples,
            "max_tokens": max_tokens,
            "max_cuts": max_cuts,
            "strict": strict,
            "quadratic_duration": quadratic_duration,
            "pack": pack,
        }
        super().__init__(
            [cuts],
            limits,
            shuffle=shuffle,
            group_by_length=group_by_length,
            buffer_size=buffer_size,
            drop_last=drop_last,
            seed=seed,
            world_size=world_size,
            rank=rank,
            constant_length=constant_length,
        )


class CutPairsSampler(PlannedSampler):
    """Yields ``(source, target)``, two CutSets with the same ids in the same order, for each batch.

    The options are those of :class:`SingleCutSampler`, with a limit of each kind for each side.
    ``max_cuts`` counts pairs, grouping keeps both sides' padding low, and a stream's default
    ``buffer_size`` is 40,000.

    :param source_cuts: a CutSet or the path of a manifest. Unshuffled batches follow its order.
        It may also be a :class:`Mixture` whose corpora are ``(source, target)`` tuples, without ``target_cuts``.
    :param target_cuts: cuts with the same ids: in any order if both sides are indexed, else in the same.
        If ``source_cuts`` is a Mixture of sources, this is a Mixture of their targets, with the same names.
    """

    def __init__(
        self,
        source_cuts: Cuts | Mixture,
        target_cuts: Cuts | Mixture | None = None,
        *,
        max_source_duration: float | None = None,
        max_target_duration: float | None = None,
        max_source_frames: int | Mapping[str, int] | None = None,
        max_target_frames: int | Mapping[str, int] | None = None,
        max_source_samples: int | None = None,
        max_target_samples: int | None = None,
        max_source_tokens: int | None = None,
        max_target_tokens: int | None = None,
        max_cuts: int | None = None,
        strict: bool = True,
        quadratic_duration: float | None = None,
        shuffle: bool = False,
        group_by_length: bool | None = None,
        buffer_size: int | None = None,
        drop_last: bool = False,
        seed: int = 0,
        world_size: int | None = None,
        rank: int | None = None,
        pack: bool = False,
        constant_length: bool = False,
    ) -> None:
        limits = {
            "max_source_duration": max_source_duration,
            "max_target_duration": max_target_duration,
            "max_source_frames": max_source_frames,
            "max_target_frames": max_target_frames,
            "max_source_samples": max_source_samples,
            "max_target_samples": max_target_samples,
            "max_source_tokens": max_source_tokens,
            "max_target_tokens": max_target_tokens,
            "max_cuts": max_cuts,
            "strict": strict,
            "quadratic_duration": quadratic_duration,
            "pack": pack,
        }
        super().__init__(
            [source_cuts, target_cuts],
            limits,
            shuffle=shuffle,
            group_by_length=group_by_length,
            buffer_size=buffer_size,
            drop_last=drop_last,
            seed=seed,
            world_size=world_size,
            rank=rank,
            constant_length=constant_length,
        )
