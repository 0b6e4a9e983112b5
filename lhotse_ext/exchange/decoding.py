"""``decode``: codes from cuts, from exports or from a model's output, as audio files to listen to."""

import io
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from lhotse.cut import Cut

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.exchange.file_names import file_stem
from lhotse_ext.exchange.orpheus import OrpheusFile
from lhotse_ext.exchange.outcome import Outcome
from lhotse_ext.exchange.speech_to_speech_item import Content
from lhotse_ext.extractors import SnacExtractor, SnacExtractorConfig
from lhotse_ext.files import replacing, writing_in
from lhotse_ext.store.fields import load_field
from lhotse_ext.store.pt_lists import load_pt_list
from lhotse_ext.text.tokens import ORPHEUS, TokenLayout

_log = logging.getLogger(__name__)


class Coded(NamedTuple):
    """Something to decode.

    :ivar codes: reads its raw codes, ``(frames, slots)``.
    :ivar provenance: what is known of the model that made them.
    :ivar duration: the true length in seconds, where that is known.
    """

    id: str
    codes: Callable[[], np.ndarray]
    provenance: Mapping[str, Any] = {}
    duration: float | None = None


def in_cuts(cuts: Iterable[Cut], field: str = "snac") -> Iterator[Coded]:
    for cut in cuts:
        info = (cut.custom or {}).get(f"{field}_info", {})
        yield Coded(cut.id, partial(load_field, cut, field), info, cut.duration)


def in_parquet(path: Path, layout: TokenLayout | None) -> Iterator[Coded]:
    file = OrpheusFile(path)
    for row_id, ids in file:
        yield Coded(row_id, partial((layout or file.layout or ORPHEUS).ids_to_codes, ids), file.snac)


def in_pt_list(path: Path) -> Iterator[Coded]:
    def codes(item: dict[str, Any]) -> np.ndarray:
        return Content.read({"snac_tokens": item.get("snac_tokens")}).codes

    for index, item in enumerate(load_pt_list(path)):
        yield Coded(str(item.get("id", f"{path.stem}-{index:06d}")), partial(codes, item))


def in_text(path: Path, layout: TokenLayout | None) -> Iterator[Coded]:
    """One sequence of ids a line, separated by spaces or commas, with or without brackets."""

    def codes(line: str, name: str) -> np.ndarray:
        try:
            ids = np.array(line.translate(str.maketrans("[],", "   ")).split(), np.int64)
        except (ValueError, OverflowError):
            raise DataError(f"Expected token ids, but the line reads {line!r:.60}. Mend or remove it.") from None
        audio = ids[ids >= (chosen := layout or ORPHEUS).audio_start]
        if extra := len(audio) % chosen.slots:  # Generation stops at its limit, wherever in a frame that is.
            _log.warning("%r ends in an unfinished frame, whose %d id(s) are not decoded.", name, extra)
        return chosen.ids_to_codes(audio[: len(audio) - extra])

    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), start=1):
        if line.strip():
            yield Coded(name := f"{path.stem}-{number}", partial(codes, line, name))


def decode(
    items: Iterable[Coded],
    folder: Path,
    model: str | None = None,
    device: str = "auto",
    ids: Collection[str] = (),
    limit: int | None = None,
) -> Outcome:
    """Write ``<id>.wav`` for each item. One that cannot be decoded is named and left out.

    :param model: a SNAC model. By default the one that made the codes, or else the 24 kHz one.
    :param ids: decode only these.
    :param limit: stop after this many.
    """
    outcome = Outcome()
    codec_of = cache(partial(_codec, device=device))
    missing = set(ids)
    uses: Counter[str] = Counter()
    with writing_in(folder):
        for item in islice((each for each in items if not ids or each.id in ids), limit):
            missing.discard(item.id)
            with outcome.item(item.id):
                if not len(codes := item.codes()):
                    raise DataError("It holds no audio ids. Check the token layout.")
                name = model or item.provenance.get("model") or SnacExtractorConfig().model
                codec = codec_of(name, item.provenance.get("weights"))
                audio, wav = codec.decode(codes, item.duration).clip(-1, 1), io.BytesIO()
                soundfile.write(wav, audio, codec.sampling_rate, "PCM_16", format="WAV")
                uses[stem := file_stem(item.id)] += 1
                repeat = f"+{uses[stem]}" if uses[stem] > 1 else ""  # No stem holds a plus sign.
                with replacing(path := folder / f"{stem}{repeat}.wav") as scratch:
                    scratch.write_bytes(wav.getbuffer())
                outcome.files.append(path)
    if missing and outcome.count + len(outcome.left_out) != limit:
        raise ConfigError(f"No item has the id {', '.join(map(repr, sorted(missing)))}. Check the spelling.")
    outcome.require_any()
    return outcome


def _codec(name: str, weights: str | None, device: str) -> SnacExtractor:
    codec = SnacExtractor(SnacExtractorConfig(name, device))
    own = codec.provenance()
    if weights not in (None, own["weights"]):
        raise ConfigError(
            f"The codes were made with the weights {weights}, but {name!r} has {own['weights']}, which would give "
            "noise. Name the model that made them with --snac."
        )
    if own["untrained"]:
        _log.warning("The weights of %r are UNTRAINED, so the audio will be noise of the right length.", name)
    return codec
