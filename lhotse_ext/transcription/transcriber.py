"""Clips into transcripts: our own encoder, then openai-whisper's decoder, in batches."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extractors import WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.models.devices import in_batches
from lhotse_ext.models.mel import SAMPLING_RATE, WHISPER_SAMPLES
from lhotse_ext.text.languages import known_language

if TYPE_CHECKING:
    from lhotse_ext.models.whisper.decoder import Decoded

DEFAULT_MODEL = "openai/whisper-large-v3-turbo"
#: The limits of openai-whisper's own ``transcribe``.
LEAST_LOG_PROBABILITY, MOST_COMPRESSION, MOST_NO_SPEECH = -1.0, 2.4, 0.6
_CPU_BATCH, _GPU_BATCH = 32, 64
# Long audio is divided between these seconds of what is left, in the quietest stretch of so many 10 ms steps.
_EARLIEST, _LATEST, _PAUSE_STEPS = 12, 25, 20


@dataclass(frozen=True)
class Transcript:
    """What Whisper heard in a clip, and how sure it was.

    :ivar language: the code of the language that it wrote in.
    :ivar mean_log_probability: over the text's tokens and its end.
    :ivar compression_ratio: how many times smaller zlib makes the text. It is high if the text repeats itself.
    :ivar finished: false if the text was cut off, in a loop or at the most tokens that the model takes.
    """

    text: str
    language: str
    language_probability: float
    mean_log_probability: float
    lowest_log_probability: float
    no_speech_probability: float
    compression_ratio: float
    finished: bool

    @property
    def is_silence(self) -> bool:
        """Whether the text was written over no speech, by openai-whisper's rule."""
        return self.no_speech_probability > MOST_NO_SPEECH and self.mean_log_probability < LEAST_LOG_PROBABILITY


class JoinedTranscript(NamedTuple):
    """What Whisper heard in all the windows of a clip, and the language of most of them."""

    text: str
    language: str


class Transcriber:
    """Whisper on one device. It decodes greedily and without times, as transformers' ``generate`` does by default.

    :param model: a hub name, a transformers folder or an openai-whisper ``.pt`` file.
    :param language: a code or a name. By default it is the one that a fine-tuned model records, or else is detected.
    :param precision: as for :class:`WhisperExtractorConfig`.
    :param stop_loops: give a clip up as soon as its text repeats itself. transformers writes on, to 448 tokens.
    :ivar batch_size: how many clips are worth collecting for one call.
    """

    sampling_rate = SAMPLING_RATE
    max_samples = WHISPER_SAMPLES

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        language: str | None = None,
        device: str = "auto",
        precision: Any = "auto",
        *,
        stop_loops: bool = True,
    ) -> None:
        from lhotse_ext.models.whisper.decoder import WhisperDecoder

        self.name, self._stop_loops = os.fspath(model), stop_loops
        self._encoder = WhisperExtractor(WhisperExtractorConfig(self.name, device, precision=precision))
        is_half = self._encoder.precision in ("float16", "bfloat16")
        self._decoder = WhisperDecoder(
            self.name, self._encoder.device, self._encoder.precision if is_half else "float32"
        )
        self.language = self.language_code(language) if language else self._decoder.own_language
        self.batch_size = _CPU_BATCH if self._encoder.device.type == "cpu" else _GPU_BATCH

    def language_code(self, language: str | None) -> str | None:
        """Whisper's code for a language's code or name. It is None for None and for words such as ``auto``.

        :raises ConfigError: the model lacks the language.
        """
        code = self._decoder.vocabulary.language_code(language)
        if code is None and known_language(language):
            raise ConfigError(
                f"{self.name} does not know the language {language!r}. Pass a multilingual --model, or --language with "
                "a code such as de, or with auto to let the model choose."
            )
        return code

    def transcribe(
        self, clips: Sequence[np.ndarray], languages: Sequence[str | None] | None = None
    ) -> list[Transcript]:
        """A transcript for each float32 mono clip at 16 kHz, of at most 30 s.

        :param languages: one for each clip, where None stands for the transcriber's.
        """
        codes = [self.language_code(each) or self.language for each in languages or [None] * len(clips)]

        def decode(audio: np.ndarray, rows: list[int]) -> list["Decoded"]:
            return self._decoder.decode(audio, [codes[i] for i in rows], self._stop_loops)

        return [self._transcript(each) for each in self._in_batches(clips, decode)]

    def transcribe_long(self, clips: Sequence[np.ndarray], languages: Sequence[str | None]) -> list[JoinedTranscript]:
        """Like :meth:`transcribe`, for clips of any length. A long one is heard in windows that end in pauses."""
        windows = list(map(in_windows, clips))
        codes = [language for language, own in zip(languages, windows, strict=True) for _ in own]
        transcripts = iter(self.transcribe([window for own in windows for window in own], codes))
        joined = []
        for own in windows:
            heard = list(islice(transcripts, len(own)))
            # Whisper writes something even for silence. In a clip of its own that is an error, but not in a long pause.
            heard = [each for each in heard if not each.is_silence] or heard[:1]
            [(language, _)] = Counter(each.language for each in heard).most_common(1)
            joined.append(JoinedTranscript(" ".join(each.text for each in heard), language))
        return joined

    def detect_languages(self, clips: Sequence[np.ndarray]) -> list[dict[str, float]]:
        """For each clip, the probability of each language by its code. It costs most of a transcript's time."""
        results = self._in_batches(clips, lambda audio, _: self._decoder.listen(audio))
        return [dict(zip(self._decoder.vocabulary.languages, each.languages.tolist(), strict=True)) for each in results]

    def _in_batches(
        self, clips: Sequence[np.ndarray], decode: Callable[[np.ndarray, list[int]], list["Decoded"]]
    ) -> list["Decoded"]:
        if (longest := max(map(len, clips), default=0)) > WHISPER_SAMPLES:
            raise DataError(f"A clip lasts {longest / SAMPLING_RATE:.1f} s, and Whisper hears 30 s at a time.")
        by_length = sorted(range(len(clips)), key=lambda i: len(clips[i]))  # A batch's texts then end at similar times.

        def run(places: list[int]) -> list["Decoded"]:
            rows = [by_length[place] for place in places]
            # The decoder needs the frames of the padding too, so the encoder is given the padding as audio.
            windows = [np.pad(clips[i], (0, WHISPER_SAMPLES - len(clips[i]))) for i in rows]
            return decode(np.stack(self._encoder.encode_clips(windows)), rows)

        results = in_batches([1] * len(clips), self.batch_size, run, lambda size: setattr(self, "batch_size", size))
        return [results[place] for place in np.argsort(by_length)]

    def _transcript(self, decoded: "Decoded") -> Transcript:
        vocabulary = self._decoder.vocabulary
        text = vocabulary.tokenizer.decode(decoded.tokens).strip()
        return Transcript(
            text=text,
            language=decoded.language,
            language_probability=float(decoded.languages[vocabulary.languages.index(decoded.language)]),
            mean_log_probability=float(np.mean(decoded.log_probabilities)),
            lowest_log_probability=min(decoded.log_probabilities),
            no_speech_probability=decoded.no_speech,
            compression_ratio=len(text.encode()) / len(zlib.compress(text.encode())),
            finished=decoded.finished,
        )


def in_windows(samples: np.ndarray) -> list[np.ndarray]:
    """Audio of any length as pieces that Whisper can hear, each of which ends in the quietest place within reach."""
    windows, step = [], SAMPLING_RATE // 100
    while len(samples) > WHISPER_SAMPLES:
        power = np.square(samples[_EARLIEST * SAMPLING_RATE : _LATEST * SAMPLING_RATE]).reshape(-1, step).sum(1)
        quietest = int(np.convolve(power, np.ones(_PAUSE_STEPS), "valid").argmin()) + _PAUSE_STEPS // 2
        window, samples = np.split(samples, [_EARLIEST * SAMPLING_RATE + quietest * step])
        windows.append(window)
    return [*windows, samples]
