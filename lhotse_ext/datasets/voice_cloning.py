"""Batches for a model that speaks a text in the voice of a prompt, as Chatterbox's T3 does."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from lhotse.cut import Cut

from lhotse_ext.datasets.batching import CutDataset, check_length, corpus_of, pad
from lhotse_ext.datasets.codes import codec_of, layout_of
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.fields import check_usable, count_frames, load_usable
from lhotse_ext.faults.leaks import speakers_of
from lhotse_ext.faults.transcripts import transcript
from lhotse_ext.models.text_tokenizer import load_tokenizer
from lhotse_ext.store.fields import true_frame_shift
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import TokenLayout

DEFAULT_TOKENIZER = "ResembleAI/chatterbox"

_SPACE, _UNKNOWN = "[SPACE]", "[UNK]"

# The order matters, since each rule sees what the earlier ones wrote. Turbo leaves out those marked False.
_PUNCTUATION = (
    ("...", ", ", False),
    ("\N{HORIZONTAL ELLIPSIS}", ", ", True),
    (":", ",", True),
    (" - ", ", ", False),
    (";", ", ", False),
    (" ,", ",", True),
)
_PLAIN_MARKS = str.maketrans("\u2014\u2013\u201c\u201d\u2018\u2019", "--\"\"''")


class VoiceCloningDataset(CutDataset):
    """Text, speech and a voice to imitate, from cuts with the field ``speaker`` and a codec's codes.

    A batch has ``speaker_emb``, float32 ``(batch, 256)``, and three int64 ``(batch, tokens)`` padded with -1:

    - ``text_tokens`` and ``text_token_lens``: the cleaned transcript; for Turbo with its end token;
    - ``speech_tokens`` and ``speech_token_lens``: the clip's codes, then the stop token;
    - ``prompt_tokens`` and ``prompt_token_lens``: the codes of the first ``prompt_duration`` seconds. They are
      the field ``<codec>_prompt`` where that holds those seconds encoded alone, and else the clip's first codes.

    S3's codes end at 6560, 6561 is kept for a start token, and 6562 is the stop token. Other codecs' codes are
    flattened, each slot with a range of its own, and followed by the same two: SNAC's stop token is 28673 at 24 kHz.

    :param tokenizer: a hub name, a folder or a ``tokenizer.json``.
    :param turbo: use Turbo's clean-up and end token. That is the default for a tokenizer that has no ``[SPACE]`` token.
    :param codec: the field that holds the codes.
    :param prompt_cuts: take the prompt and the speaker embedding from another clip of the same speaker among
        these, so that they do not give the target away. They are kept in memory. The choice follows from
        ``seed``, :meth:`set_epoch` and the cut's id.
    :param one_speaker: say that a corpus of ``prompt_cuts`` which names no speaker has only one. That is known
        of LJSpeech.
    :param max_text_tokens: refuse a clip with more, as ``max_speech_tokens`` does. The defaults are Chatterbox's.
    """

    def __init__(
        self,
        tokenizer: str | os.PathLike[str] = DEFAULT_TOKENIZER,
        *,
        turbo: bool | None = None,
        codec: str = "s3",
        prompt_duration: float = 3.0,
        prompt_cuts: Iterable[Cut] | None = None,
        one_speaker: bool = False,
        max_text_tokens: int | None = 2048,
        max_speech_tokens: int | None = 4096,
        seed: int = 0,
    ) -> None:
        if not 0 < prompt_duration < math.inf:
            raise ConfigError(f"prompt_duration must be above 0 seconds, not {prompt_duration}.")
        name = os.fspath(tokenizer)
        self._tokenizer, end = load_tokenizer(name)
        has_space = self._tokenizer.token_to_id(_SPACE) is not None
        self.turbo = not has_space if turbo is None else turbo
        if self.turbo and end is None:
            raise ConfigError(f"Turbo needs a tokenizer with an end-of-text token, which {name!r} lacks.")
        if not self.turbo and not has_space:
            raise ConfigError(f"The standard model needs a tokenizer with {_SPACE}, which {name!r} lacks.")
        self._text_ending = [end] if self.turbo and end is not None else []
        self._codec, self._prompt_duration, self._seed = codec, prompt_duration, seed
        self._max_text_tokens, self._max_speech_tokens = max_text_tokens, max_speech_tokens
        self._others = None if prompt_cuts is None else SpeakerClips(prompt_cuts, self._check_lender, one_speaker)

    @property
    def text_vocab_size(self) -> int:
        """One more than the highest text token."""
        return max(self._tokenizer.get_vocab().values()) + 1

    def stop_token(self, cut: Cut) -> int:
        """The highest speech token for the codes that ``cut`` carries."""
        layout = self._layout(cut)
        return layout.slots * layout.codebook_size + 1

    def _check(self, cut: Cut) -> None:
        check_length(len(self._text_tokens(cut)), self._max_text_tokens, "text")
        count = self._layout(cut).slots * count_frames(cut, self._codec) + 1
        check_length(count, self._max_speech_tokens, "speech")
        check_usable(cut, self._codec)
        self.models.check(cut, self._codec)
        if self._others is None:
            self._check_voice(cut)
        else:
            self._voice(cut)

    def _load(self, cut: Cut) -> dict[str, Any]:
        voice = self._voice(cut)
        return {
            "speaker": load_usable(voice, "speaker"),
            "text": self._text_tokens(cut),
            "speech": self._speech_tokens(cut),
            "prompt": self._prompt_tokens(voice),
        }

    def _collate(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        batch = {"speaker_emb": torch.from_numpy(np.stack([item["speaker"] for item in items]))}
        for name in ("text", "speech", "prompt"):
            batch[f"{name}_tokens"], batch[f"{name}_token_lens"] = pad([item[name] for item in items])
        return batch

    def _voice(self, cut: Cut) -> Cut:
        """The clip that gives the prompt and the speaker embedding."""
        if self._others is None:
            return cut
        return self._others.other_than(cut, int(self._generator(self._seed, cut.id).integers(1 << 32)))

    def _speech_tokens(self, cut: Cut) -> np.ndarray:
        return np.append(self._flatten(cut, load_usable(cut, self._codec)), self.stop_token(cut))

    def _flatten(self, cut: Cut, codes: np.ndarray) -> np.ndarray:
        layout = self._layout(cut)
        return layout.codes_to_ids(codes) - layout.audio_start

    def _text_tokens(self, cut: Cut) -> list[int]:
        text = chatterbox_text(transcript(cut), turbo=self.turbo)
        encoding = self._tokenizer.encode(text if self.turbo else text.replace(" ", _SPACE))
        if 2 * encoding.tokens.count(_UNKNOWN) > len(encoding.ids) - encoding.tokens.count(_SPACE):
            raise DataError(
                f"The tokenizer lacks most of the transcript's characters, and gives {_UNKNOWN} for them. "
                "Use a tokenizer for this language."
            )
        return encoding.ids + self._text_ending

    def _layout(self, cut: Cut) -> TokenLayout:
        return layout_of(codec_of(cut, self._codec))

    def _check_voice(self, cut: Cut) -> None:
        check_usable(cut, "speaker")
        self.models.check(cut, "speaker")

    def _check_lender(self, cut: Cut) -> None:
        self._layout(cut)
        check_usable(cut, self._codec)
        self._check_voice(cut)
        self.models.check(cut, self._codec)

    def _prompt_tokens(self, cut: Cut) -> np.ndarray:
        field = f"{self._codec}_prompt"
        prompt = Provenance.of(cut, field)
        is_stored = (
            prompt.entries.get("prompt_duration") == self._prompt_duration
            and prompt.same_weights(Provenance.of(cut, self._codec))
            and abs(cut.duration - cut.custom[self._codec].duration) <= 1e-3  # A truncated cut may start elsewhere.
        )
        return self._flatten(cut, load_usable(cut, field) if is_stored else self._unstored_prompt(cut))

    def _unstored_prompt(self, cut: Cut) -> np.ndarray:
        frames = math.ceil(round(self._prompt_duration / true_frame_shift(cut, self._codec), 6))
        return load_usable(cut, self._codec)[:frames]


class SpeakerClips:
    """Cuts by corpus and speaker, to take a voice from.

    :param check: raises :class:`DataError` for a cut that cannot lend its voice.
    """

    def __init__(self, cuts: Iterable[Cut], check: Callable[[Cut], None], one_speaker: bool) -> None:
        self._corpora: dict[str | None, dict[frozenset[str], list[Cut]]] = {}
        self._refusals: dict[frozenset[str], str] = {}  # Why the first of a speaker's unusable clips is so.
        for cut in cuts:
            try:
                check(cut)
            except DataError as error:
                self._refusals.setdefault(speakers_of(cut), f" {cut.id!r} cannot give one: {error}")
            else:
                self._corpora.setdefault(corpus_of(cut), {}).setdefault(speakers_of(cut), []).append(cut)
        if not self._corpora:
            raise ConfigError(f"There is no clip to take a voice prompt from.{next(iter(self._refusals.values()), '')}")
        for corpus, by_speaker in self._corpora.items():
            if not (any(by_speaker) or one_speaker or all(map(_is_ljspeech, by_speaker[frozenset()]))):
                which = f"No cut of {corpus!r}" if corpus else "No cut"
                raise ConfigError(
                    f"{which} names its speaker, so a prompt could be in anyone's voice. Name the speakers, or "
                    "if there is only one, say so with one_speaker=True (--one-speaker)."
                )

    def other_than(self, cut: Cut, draw: int = 0) -> Cut:
        """A clip of the same speaker that shares no audio with ``cut``.

        :param draw: any number; it chooses among the clips.
        """
        speakers = speakers_of(cut)
        # Two corpora may each have a speaker "1". Clips that name no corpus serve for the cuts of any.
        by_speaker = self._corpora.get(corpus_of(cut)) or self._corpora.get(None, {})
        if not speakers and any(by_speaker):
            raise DataError("The cut names no speaker, so no other clip can lend its voice. Name its speaker.")
        clips = by_speaker.get(speakers, [])
        for i in range(draw, draw + len(clips)):
            if not _share_audio(cut, other := clips[i % len(clips)]):
                return other
        raise DataError(
            f"There is no other usable clip of {' and '.join(sorted(speakers)) or 'its speaker'} to take a prompt "
            "from. Add one, remove the cut, or take no prompts from other clips."
            f"{self._refusals.get(speakers, '')}"
        )


def _is_ljspeech(cut: Cut) -> bool:
    return cut.has_recording and any("LJSpeech-1." in str(each.source) for each in cut.recording.sources)


def _share_audio(first: Cut, second: Cut) -> bool:
    """Whether two cuts overlap. Different ids do not rule that out, as a sampler renames the cuts it repeats."""
    if first.id == second.id:
        return True
    recording = getattr(first, "recording_id", None)
    overlap = min(first.end, second.end) - max(first.start, second.start)
    return recording is not None and recording == getattr(second, "recording_id", None) and overlap > 1e-3


def chatterbox_text(text: str, *, turbo: bool = False) -> str:
    """Clean ``text`` as Chatterbox does before synthesis, quirks included, so that training sees the same.

    Empty text stays empty, where Chatterbox would put in a sentence of its own.
    """
    if text[:1].islower():
        text = text[0].upper() + text[1:]
    text = " ".join(text.split())
    for old, new, in_turbo in _PUNCTUATION:
        if in_turbo or not turbo:
            text = text.replace(old, new)
    text = text.translate(_PLAIN_MARKS).rstrip(" ")
    if text and not text.endswith(tuple(".!?-,")):
        text += "."
    return text
