"""``lhotse-ext plan``: what an epoch's batches will look like."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from lhotse import CutSet

from lhotse_ext.cli.cut_arguments import EXISTING
from lhotse_ext.store.folder import find_parts
from lhotse_ext.store.mixtures import find_split, is_mixture_file, read_mixture
from lhotse_ext.terminal import echo, length_of_time
from lhotse_samplers import CutPairsSampler, SingleCutSampler
from lhotse_samplers.planning.batches import UNITS
from lhotse_samplers.summary import Summary, summarize

_COUNT: click.ParamType = click.IntRange(min=1)


def _seconds(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise click.BadParameter(f"{value} is not a positive number of seconds.")
    return value


def _frames(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, int] | None:
    limits = {}
    for value in values:
        field, _, count = value.rpartition("=")
        limits[field or "features"] = _COUNT.convert(count, option, context)
    return limits or None


_SECONDS: dict[str, Any] = {"type": float, "callback": _seconds, "metavar": "SECONDS"}
_FRAMES: dict[str, Any] = {"multiple": True, "callback": _frames, "metavar": "[FIELD=]N"}
_NUMBER: dict[str, Any] = {"type": _COUNT, "metavar": "N"}


@click.command()
@click.argument("cuts", type=EXISTING)
@click.argument("target_cuts", type=EXISTING, required=False)
@click.option("--max-duration", **_SECONDS, help="The most audio in a batch.")
@click.option("--max-frames", **_FRAMES, help="The most frames of the features, or of FIELD. Repeatable.")
@click.option("--max-samples", **_NUMBER, help="The most audio samples in a batch.")
@click.option("--max-tokens", **_NUMBER, help="The most num_tokens in a batch.")
@click.option("--max-cuts", **_NUMBER, help="The most cuts, or pairs, in a batch.")
@click.option("--max-target-duration", **_SECONDS, help="For the target.  [default: --max-duration]")
@click.option("--max-target-frames", **_FRAMES, help="For the target.")
@click.option("--max-target-samples", **_NUMBER, help="For the target.")
@click.option("--max-target-tokens", **_NUMBER, help="For the target.")
@click.option("--strict/--no-strict", default=True, show_default=True, help="Limit padded size, or the sum.")
@click.option("--pack", is_flag=True, help="Fill each batch as one row, up to the limit on its sum.")
@click.option("--quadratic-duration", **_SECONDS, help="The duration at which a cut counts double.")
@click.option("--shuffle/--no-shuffle", default=True, show_default=True, help="Shuffle, as in training.")
@click.option("--group-by-length/--no-group-by-length", default=None, help="[default: as --shuffle]")
@click.option("--buffer-size", **_NUMBER, help="Cuts grouped at a time.  [default: chosen from the data]")
@click.option("--drop-last", is_flag=True, help="Leave out an incomplete last step.")
@click.option("--constant-length", is_flag=True, help="Give every epoch the same number of steps.")
@click.option("--world-size", **_NUMBER, default=1, show_default=True, help="The number of ranks.")
@click.option("--seed", default=0, show_default=True)
@click.option("--epoch", default=0, show_default=True)
def plan(cuts: Path, target_cuts: Path | None, epoch: int, **options: Any) -> None:
    """Report an epoch's steps, padding, fill, largest batch and rank balance, without reading audio.

    CUTS is a cut manifest, a dataset's folder (its training split, if it has several) or a mixture's YAML file.
    With TARGET_CUTS, or data that has both sides, batches hold pairs joined by id: the limits are then the
    source's, and --max-target-* are the target's.
    """
    sides, paired = _find_sides(cuts, target_cuts)
    _check_call(options, paired=paired)
    if paired:
        options["max_target_duration"] = options["max_target_duration"] or options["max_duration"]
        options.update({f"max_source_{unit}": options.pop(f"max_{unit}") for unit in UNITS})
    given = {name: value for name, value in options.items() if value is not None}
    try:
        sampler = (CutPairsSampler if paired else SingleCutSampler)(*sides, rank=0, **given)
        sampler.set_epoch(epoch)
        summary = summarize(sampler)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
    for label, text in _lines(summary, options["world_size"]):
        echo(f"{label:<20}  {text}")


def _find_sides(cuts: Path, target_cuts: Path | None) -> tuple[list[Any], bool]:
    """Return the sampler's positional arguments, and whether they hold pairs."""
    if is_mixture_file(cuts):
        if target_cuts:
            raise click.UsageError("Leave out TARGET_CUTS. A mixture's file gives pairs as [source, target].")
        mixture = read_mixture(cuts)
        return [mixture], any(isinstance(corpus, tuple) for corpus in mixture.corpora.values())
    manifests = [manifest for path in (cuts, target_cuts) if path for manifest in find_split(path)]
    if len(manifests) > 2:
        raise click.UsageError("A folder that holds pairs is planned alone. Leave out TARGET_CUTS, or give manifests.")
    if cuts.is_dir() and len(find_parts(cuts)) > len(manifests):
        echo(f"Planning {' and '.join(manifest.name for manifest in manifests)}.", err=True)
    # A Shar folder can only be streamed, which summarize() explains.
    return [CutSet.from_shar(in_dir=each) if each.is_dir() else each for each in manifests], len(manifests) == 2


def _check_call(options: dict[str, Any], *, paired: bool) -> None:
    limits = [name for name, value in options.items() if name.startswith("max_") and value is not None]
    if not limits:
        raise click.UsageError("Give a limit on the batch, such as --max-duration 600.")
    if not paired and any(name.startswith("max_target_") for name in limits):
        raise click.UsageError("The --max-target-* options need TARGET_CUTS.")
    if options["quadratic_duration"] and not any(name.endswith("_duration") for name in limits):
        raise click.UsageError("--quadratic-duration needs --max-duration.")
    if options["pack"] and limits == ["max_cuts"]:
        raise click.UsageError("--pack needs the size of a row, such as --max-tokens 4096.")


def _lines(summary: Summary, ranks: int) -> Iterator[tuple[str, str]]:
    paired = len(summary.sides) == 2
    noun = "Pairs" if paired else "Cuts"
    yield noun, f"{summary.cuts:,}"
    yield "Steps", f"{summary.steps:,}" + (f" on each of {ranks} ranks" if ranks > 1 else "")
    fewest, median, largest = summary.batch_sizes
    yield f"{noun} in a batch", f"{fewest:,} to {largest:,}, median {median:,}"
    yield "Fill", f"{summary.fill:.1%} of the tightest limit"
    side_names = ["source ", "target "] if paired else [""]
    for name, side in zip(side_names, summary.sides, strict=True):
        yield f"{name}audio".capitalize(), length_of_time(side.seconds)
        yield f"{name}padding".capitalize(), f"{side.padding:.1%}"
        yield f"Largest {name}batch", f"{side.largest_padded_seconds:,.1f} s padded, size {side.cuts_in_largest:,}"
    least, most = map(length_of_time, summary.rank_seconds)
    yield "Rank balance", f"{least} to {most} padded for each rank; {summary.waiting:.1%} spent waiting"
    if summary.over_limit:
        yield "Over a limit", f"{summary.over_limit:,}, each alone in its batch"
    if summary.dropped:
        yield "Dropped", f"{summary.dropped:,}"
    if summary.repeated:
        yield "Repeated", f"{summary.repeated:,}, so that every rank has a last batch"
    for name, corpus in summary.corpora.items():
        passes = f"{corpus.passes:,.2f}" if corpus.passes >= 0.1 else f"{corpus.passes:.2g}"
        yield f"Corpus {name}", f"{corpus.share:.1%} of the epoch, {corpus.cuts:,} {noun.lower()}, {passes} passes"
