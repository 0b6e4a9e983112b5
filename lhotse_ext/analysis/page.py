"""The report as one HTML page. It has no script and loads nothing: plots are boxes, and audio is inline."""

from collections.abc import Iterable, Mapping, Sequence

import jinja2
from lhotse.cut import Cut

from lhotse_ext.analysis import outline
from lhotse_ext.analysis.examples import Sound
from lhotse_ext.analysis.exhibits import exhibits_of
from lhotse_ext.analysis.outline import Json
from lhotse_ext.analysis.players import Decoders, players_of
from lhotse_ext.analysis.plots import plots_of


def render(
    report: Json, sounds: Mapping[str, Sequence[Sound]], cuts: Mapping[str, Iterable[Cut]], decoders: Decoders
) -> str:
    """
    :param sounds: by part, what its examples are played from.
    :param cuts: by part, where the clips that the findings name are looked up.
    """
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
        plots={name: list(plots_of(part, report["thresholds"])) for name, part in report["parts"].items()},
        exhibits=exhibits_of(report, cuts),
        players={name: [list(players_of(sound, decoders)) for sound in each] for name, each in sounds.items()},
    )
