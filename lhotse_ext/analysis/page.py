"""The report as one HTML page. It has no script and loads nothing: plots are boxes, and audio is inline."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2

from lhotse_ext.analysis import outline
from lhotse_ext.analysis.outline import Json
from lhotse_ext.analysis.players import Decoders, players_of
from lhotse_ext.analysis.survey import Sound

_PLOTTED_LEVELS = 8


class Plot(NamedTuple):
    """Bars, each with its tooltip, between two labelled ends."""

    title: str
    unit: str
    bars: list[tuple[int, str]]
    left: str
    right: str


def render(report: Json, sounds: Mapping[str, Sequence[Sound]], decoders: Decoders) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lhotse_ext.analysis", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: outline.visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        report=report,
        outline=outline,
        plots={name: list(_plots(part)) for name, part in report["parts"].items()},
        players={name: [list(players_of(sound, decoders)) for sound in each] for name, each in sounds.items()},
    )


def _plots(part: Json) -> Iterator[Plot]:
    spreads = {"Duration, seconds": part["seconds"]}
    spreads |= {f"Frames of {name}": each["frames"] for name, each in (part["values"] | part["codes"]).items()}
    spreads |= {"Characters of text": part["text"]["characters"], "Text tokens": part["text"]["tokens"]}
    for title, spread in spreads.items():
        if spread:
            start, width, counts = (spread["histogram"][key] for key in ("start", "width", "counts"))
            bars = [(count, f"{count:,} from {start + i * width:g}") for i, count in enumerate(counts)]
            yield Plot(title, "sample", bars, f"{start:g}", f"{start + len(counts) * width:g}")
    for name, codes in part["codes"].items():
        for level, use in enumerate(codes["levels"][:_PLOTTED_LEVELS]):
            if use["tokens"]:
                group = use["codes"] // len(use["by_rank"])
                bars = [
                    (count, f"{count:,} tokens in the codes of rank {i * group + 1:,} to {(i + 1) * group:,}")
                    for i, count in enumerate(use["by_rank"])
                ]
                yield Plot(f"Codebook use, {name} level {level}", "token", bars, "commonest codes", "rarest")
