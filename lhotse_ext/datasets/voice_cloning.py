"""Batches for a model that speaks a text in the voice of a prompt, as Chatterbox's T3 does."""

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from lhotse.cut import Cut

from lhotse_ext.datasets.batching import CutDataset, pad
from lhotse_ext.datasets.chatterbox_text import chatterbox_text
from lhotse_ext.datasets.codes import codec_of, count_frames, layout_of
from lhotse_ext.datasets.mixed_weights import MixedWeights
from lhotse_ext.datasets.requirements import check_length, load_embeddings, transcript
from lhotse_ext.datasets.voice_prompts import SpeakerClips
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.store.fields import check_field, load_field, true_frame_shift
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import TokenLayout

DEFAULT_TOKENIZER = "ResembleAI/chatterbox"

_SPACE, _UNKNOWN = "[SPACE]", "[UNK]"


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
        max_text_tokens: int | None = 2048,
        max_speech_tokens: int | None = 4096,
        seed: int = 0,
    ) -> None:
        from lhotse_ext.models.tokenizer_files import load_tokenizer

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
        self._weights = MixedWeights()
        self._others = None if prompt_cuts is None else SpeakerClips(filter(self._has_voice, prompt_cuts))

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
        voice = self._voice(cut)
        check_field(voice, "speaker")
        self._weights.watch(voice, "speaker")
        self._weights.watch(cut, self._codec)

    def _load(self, cut: Cut) -> dict[str, Any]:
        voice = self._voice(cut)
        return {
            "speaker": load_embeddings(voice, "speaker"),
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
        return np.append(self._flatten(cut, load_field(cut, self._codec)), self.stop_token(cut))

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

    def _has_voice(self, cut: Cut) -> bool:
        """Whether the cut can lend its voice. One that cannot is named when it is itself trained on."""
        try:
            self._layout(cut)
            check_field(cut, "speaker")
        except DataError:
            return False
        return True

    def _prompt_tokens(self, cut: Cut) -> np.ndarray:
        field = f"{self._codec}_prompt"
        prompt = Provenance.of(cut, field)
        is_stored = (
            prompt.entries.get("prompt_duration") == self._prompt_duration
            and prompt.same_weights(Provenance.of(cut, self._codec))
            and abs(cut.duration - cut.custom[self._codec].duration) <= 1e-3  # A truncated cut may start elsewhere.
        )
        return self._flatten(cut, load_field(cut, field) if is_stored else self._unstored_prompt(cut))

    def _unstored_prompt(self, cut: Cut) -> np.ndarray:
        frames = math.ceil(round(self._prompt_duration / true_frame_shift(cut, self._codec), 6))
        return load_field(cut, self._codec)[:frames]
