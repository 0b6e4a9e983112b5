"""``decode``: any codec's codes as audio files to listen to."""

import io
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path

import soundfile
from lhotse.utils import compute_num_samples

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.exchange.coded import Coded
from lhotse_ext.exchange.file_names import as_unicode, file_stem
from lhotse_ext.exchange.outcome import Outcome
from lhotse_ext.extractors import ModelExtractor, decoder_for
from lhotse_ext.files import replacing, writing_in


def decode(
    items: Iterable[Coded],
    folder: Path,
    model: str | None = None,
    device: str = "auto",
    ids: Collection[str] = (),
    limit: int | None = None,
) -> Outcome:
    """Write ``<id>.wav`` for each item. One that cannot be decoded is named and left out.

    :param model: where the codec's weights are. By default they are where the codes' provenance says.
    :param ids: decode only these.
    :param limit: stop after this many.
    """
    outcome = Outcome()
    decoders: dict[str, ModelExtractor] = {}
    wanted = set(map(as_unicode, ids))
    missing = set(wanted)
    uses: Counter[str] = Counter()
    with writing_in(folder):
        for item in islice((each for each in items if not wanted or as_unicode(each.id) in wanted), limit):
            missing.discard(as_unicode(item.id))
            with outcome.item(item.id):
                codes, codec = item.read()
                if not len(codes):
                    raise DataError("It holds no audio ids. Check the token layout.")
                if codec.digest() not in decoders:
                    decoders[codec.digest()] = decoder_for(codec, model, device)
                decoder = decoders[codec.digest()]
                audio, wav = decoder.decode(codes).clip(-1, 1), io.BytesIO()
                if item.duration is not None:  # Codes whose repeated frames were removed are shorter already.
                    audio = audio[: compute_num_samples(item.duration, decoder.sampling_rate)]
                soundfile.write(wav, audio, decoder.sampling_rate, "PCM_16", format="WAV")

                stem = file_stem(item.id)
                uses[stem] += 1
                # No stem holds a plus sign, so a repeated id cannot take another id's name.
                path = folder / (f"{stem}.wav" if uses[stem] == 1 else f"{stem}+{uses[stem]}.wav")
                with replacing(path) as scratch:
                    scratch.write_bytes(wav.getbuffer())
                outcome.files.append(path)
    stopped_early = outcome.count + len(outcome.left_out) == limit
    if missing and not stopped_early:
        raise ConfigError(f"No item has the id {', '.join(map(repr, sorted(missing)))}. Check the spelling.")
    outcome.require_any()
    return outcome
