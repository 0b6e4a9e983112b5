"""Mixtures beside Lhotse's mux, packed rows, and start-up: ``python -m benchmarks.sampling.mixtures``."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.sampling.corpus import write_manifest
from benchmarks.sampling.runs import Bench, Entrant, timing
from benchmarks.tables import print_table

#: Each corpus's part of all the cuts, and its median duration.
CORPORA = {"books": (0.7, 9), "calls": (0.25, 4), "rare": (0.05, 6)}


def three_corpora(bench: Bench, cuts: int) -> list[Path]:
    """Write corpora that all use the same ids. Manifests with the same name are written once."""
    paths = []
    for seed, (name, (part, median)) in enumerate(CORPORA.items()):
        count = round(cuts * part)
        paths.append(write_manifest(bench.folder / f"{name}-{count}.jsonl.gz", count, median, seed))
    return paths


def extracted(bench: Bench) -> list[Path]:
    count = bench.cuts // 10
    return [write_manifest(bench.folder / f"extracted-{count}.jsonl.gz", count, 9, 0, extracted=True)]


def mixture(bench: Bench) -> Iterator[list[str]]:
    whole, tenth = three_corpora(bench, bench.cuts), three_corpora(bench, bench.cuts // 10)
    plans = [bench.run("plans", "ours", paths) for paths in (whole, tenth)]  # This builds the indexes too.
    for case, name in (("epoch", "The epoch of one rank of 64"), ("resume", "Resuming at 90%, up to the first batch")):
        large, small = bench.race(case, Entrant("ours", whole), Entrant("ours", tenth))
        peer = bench.run(case, "lhotse", tenth)
        if case == "epoch":
            start_up = peer["start_up"]  # Lhotse's time to its first batch does not grow with the corpus.
        peer_at_full_size = start_up + 10 * (peer["seconds"] - start_up)
        ratios = f"{peer_at_full_size / large['seconds']:.0f}x, {peer['seconds'] / small['seconds']:.0f}x"
        yield [name, timing(large), timing(small), timing(peer), ratios]
        if case == "epoch":
            yield ["Padding", *(f"{result['padding']:.2%}" for result in (*plans, peer)), ""]
    peak = bench.run("memory", "ours", whole)["bytes"]
    yield ["A rank's peak memory", f"{peak / bench.cuts:.0f} bytes a cut", "", "", ""]


def packing(bench: Bench) -> Iterator[list[str]]:
    for kind, name in (("packed", "`pack=True`"), ("summed", "`strict=False`"), ("padded", "Padded batches")):
        result = bench.run("plans", kind, extracted(bench))
        yield [name, f"{result['fill']:.2%}", f"{result['seconds']:.2f} s", f"{result['again']:.2%}"]


def start_up(bench: Bench) -> Iterator[list[str]]:
    paths = extracted(bench)
    plain, *others = bench.race("first_read", *(Entrant(kind, paths) for kind in ("ours", "padded", "frames")))
    for limit, result in zip(("max_tokens", "max_frames"), others, strict=True):
        against = f"{timing(plain)} for the index alone"
        yield [
            f"The first use of `{limit}`",
            timing(result),
            against,
            f"{result['seconds'] / plain['seconds']:.2f}x the time",
        ]
    result = bench.run("selection", "padded", paths)
    against = f"{result['filter']:.3f} s for `filter`, with {'the same' if result['same'] else 'ANOTHER'} result"
    yield ["`select`", timing(result), against, f"{result['filter'] / result['seconds']:.0f}x as fast"]


@click.command(help=__doc__)
@click.option("--cuts", default=2_000_000, show_default=True, help="Lhotse, packing and start-up get a tenth.")
@click.option("--repeats", default=3, show_default=True, help="Our times are the best of this many runs.")
@click.option("--only", type=click.Choice(["mixture", "packing", "start-up"]), help="Print one table.")
@click.option("--keep", type=Path, help="Keep the manifests in this folder for the next run.")
def main(cuts: int, repeats: int, only: str | None, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(keep or Path(scratch), cuts, repeats, cases="benchmarks.sampling.mixture_cases")
        bench.folder.mkdir(parents=True, exist_ok=True)
        if only in (None, "mixture"):
            heads = ["", f"Ours, {cuts:,} cuts", f"Ours, {cuts // 10:,}", f"Lhotse, {cuts // 10:,}", "Ratios"]
            print_table(heads, mixture(bench))
        if only in (None, "packing"):
            print_table(["", "Fill", "Planning an epoch", "Mates that meet again"], packing(bench))
        if only in (None, "start-up"):
            print_table(["", "Time", "Against", "Ratio"], start_up(bench))


if __name__ == "__main__":
    main()
