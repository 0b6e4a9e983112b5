"""The report as one HTML page. It has no script and loads nothing: plots are boxes, and audio is inline."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
import soundfile

from lhotse_ext.analysis import outline
from lhotse_ext.analysis.outline import Json
from lhotse_ext.analysis.survey import Sound
from lhotse_ext.audio.reading import read_cut
from lhotse_ext.errors import DataError
from lhotse_ext.models.devices import choose_device
from lhotse_ext.text.tokens import ORPHEUS, TokenLayout

_PLAYED_SECONDS = 20
_PLAYED_RATE = 16000


class Plot(NamedTuple):
    """Bars, each with its tooltip, between two labelled ends."""

    title: str
    unit: str
    bars: list[tuple[int, str]]
    left: str
    right: str


class Player(NamedTuple):
    """Without a ``source``, the ``label`` says why there is nothing to play."""

    label: str
    source: str | None = None


def render(report: Json, sounds: Mapping[str, Sequence[Sound]], snac: str | None) -> str:
    """:param snac: the model that decodes the examples' codes, if any."""
    codec = None
    if snac:
        from lhotse_ext.models.snac.codec import SnacCodec

        codec = SnacCodec(snac, choose_device("cpu"))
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
        players={name: [list(_players(sound, codec)) for sound in each] for name, each in sounds.items()},
    )


def _plots(part: Json) -> Iterator[Plot]:
    spreads = {"Duration, seconds": part["seconds"]}
    spreads |= {f"Frames of {name}": each["frames"] for name, each in (part["whisper"] | part["snac"]).items()}
    spreads |= {"Characters of text": part["text"]["characters"], "Text tokens": part["text"]["tokens"]}
    for title, spread in spreads.items():
        if spread:
            start, width, counts = (spread["histogram"][key] for key in ("start", "width", "counts"))
            bars = [(count, f"{count:,} from {start + i * width:g}") for i, count in enumerate(counts)]
            yield Plot(title, "sample", bars, f"{start:g}", f"{start + len(counts) * width:g}")
    for name, codes in part["snac"].items():
        for level, use in enumerate(codes["levels"]):
            if use["tokens"]:
                group = use["codes"] // len(use["by_rank"])
                bars = [
                    (count, f"{count:,} tokens in the codes of rank {i * group + 1:,} to {(i + 1) * group:,}")
                    for i, count in enumerate(use["by_rank"])
                ]
                yield Plot(f"Codebook use, {name} level {level}", "token", bars, "commonest codes", "rarest")


def _players(sound: Sound, codec: Any) -> Iterator[Player]:
    if sound.cut is not None:
        is_long = sound.cut.duration > _PLAYED_SECONDS
        try:
            cut = sound.cut.truncate(duration=_PLAYED_SECONDS) if is_long else sound.cut
            yield _player("recording", read_cut(cut, [_PLAYED_RATE])[_PLAYED_RATE], _PLAYED_RATE, is_long)
        except DataError as error:
            yield Player(f"The recording cannot be played: {error}")
    if sound.tokens is not None and codec is not None:
        tokens = sound.tokens[: _PLAYED_SECONDS * codec.sampling_rate // codec.frame_length]
        try:
            if tokens.size and tokens.min() >= ORPHEUS.audio_start:
                tokens = TokenLayout(slots=tokens.shape[1]).ids_to_codes(tokens.reshape(-1))
            label = "decoded codes" + " (untrained weights)" * codec.untrained
            yield _player(label, codec.decode(tokens), codec.sampling_rate, len(tokens) < len(sound.tokens))
        except DataError as error:
            yield Player(f"The codes cannot be played: {error}")
    elif sound.tokens is not None and sound.cut is None:
        yield Player("There is no recording. To hear the codes, pass --snac MODEL.")


def _player(label: str, samples: np.ndarray, sampling_rate: int, shortened: bool) -> Player:
    file = io.BytesIO()
    soundfile.write(file, samples.clip(-1, 1), sampling_rate, "PCM_16", format="FLAC")
    source = "data:audio/flac;base64," + base64.b64encode(file.getvalue()).decode()
    return Player(label + f", first {_PLAYED_SECONDS} s" * shortened, source)
