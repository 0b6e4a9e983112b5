"""Our samplers beside Lhotse's DynamicBucketingSampler: ``python -m benchmarks.sampling``."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.sampling.runs import Bench, Entrant, timing
from benchmarks.tables import print_table


def quality(bench: Bench) -> Iterator[list[str]]:
    for name, sides in (("`SingleCutSampler`", ["source"]), ("`CutPairsSampler`", ["source", "target"])):
        for kind, label in (("ours", name), ("lhotse", "Lhotse" + ", pairs" * (len(sides) - 1))):
            result = bench.run("quality", kind, list(map(bench.manifest, sides)))
            padding = " / ".join(f"{share:.2%}" for share in result["padding"])
            yield [label, padding, f"{result['broken']:.0%}", f"{result['again']:.1%}"]


def speed(bench: Bench, lhotse2: Path | None) -> Iterator[list[str]]:
    names = {
        "first_read": "Building the index, against Lhotse reading the manifest once",
        "epoch": "The epoch of one rank of 64, index built",
        "resume": "Resuming at 90%, up to the first batch, index built",
    }
    for case, name in names.items():
        peers = {name: Entrant("lhotse", [bench.manifest()])}
        if lhotse2 and case == "resume":
            plain = bench.manifest(suffix=".jsonl")  # Lhotse 2 cannot index gzip
            peers["The same against Lhotse 2 with its own index"] = Entrant("lhotse-indexed", [plain], lhotse2)
        ours, *results = bench.race(case, Entrant("ours", [bench.manifest()]), *peers.values())
        for label, peer in zip(peers, results, strict=True):
            yield [label, timing(ours), timing(peer), f"{peer['seconds'] / ours['seconds']:.1f}x"]


def scaling(bench: Bench) -> Iterator[list[str]]:
    sizes = [Entrant("ours", [bench.manifest(scale=scale)]) for scale in (1, 10)]
    for case, name in (("first_read", "Building the index"), ("epoch", "The epoch of one rank of 64")):
        small, large = (result["seconds"] for result in bench.race(case, *sizes))
        yield [name, f"{small:.3f} s", f"{large:.3f} s", f"{large / small:.1f}x"]
    small, large = (bench.run("memory", *size)["bytes"] for size in sizes)
    slope = (large - small) / (9 * bench.cuts)
    yield ["That rank's peak memory", f"{small / 1e6:.1f} MB", f"{large / 1e6:.1f} MB", f"{slope:.0f} bytes a cut"]


@click.command(help=__doc__)
@click.option("--cuts", default=200_000, show_default=True, help="Scaling also uses ten times as many.")
@click.option("--repeats", default=3, show_default=True, help="Each time is the best of this many runs.")
@click.option("--only", type=click.Choice(["quality", "speed", "scaling"]), help="Print one table.")
@click.option("--keep", type=Path, help="Keep the manifests in this folder for the next run.")
@click.option("--lhotse2", type=click.Path(exists=True, path_type=Path), help="A folder that holds Lhotse 2.")
def main(cuts: int, repeats: int, only: str | None, keep: Path | None, lhotse2: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(keep or Path(scratch), cuts, repeats)
        bench.folder.mkdir(parents=True, exist_ok=True)
        if only in (None, "quality"):
            heads = ["", "Padding (source / target)", "Batches over a limit", "Mates that meet again"]
            print_table(heads, quality(bench))
        if only in (None, "speed"):
            print_table(["", "Ours", "Lhotse", "Ratio"], speed(bench, lhotse2))
        if only in (None, "scaling"):
            print_table(["", f"{cuts:,} cuts", f"{10 * cuts:,} cuts", "Growth"], scaling(bench))


if __name__ == "__main__":
    main()
