"""Batches for models that take a whole frame of codes at each step, such as CSM, with or without delays."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from lhotse.cut import Cut

from lhotse_ext.datasets.batching import IGNORED, CutDataset, check_duration, length_mask, pad
from lhotse_ext.datasets.codes import codec_of
from lhotse_ext.datasets.voice_cloning import SpeakerClips
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.fields import check_usable, load_usable
from lhotse_ext.faults.transcripts import transcript
from lhotse_ext.models.text_tokenizer import TextTokenizer


class CodecFramesDataset(CutDataset):
    """Text and frames of codes along one axis, from cuts with a transcript and a codec's codes. A row is::

        the prompt's TEXT, its FRAMES, an end frame, the cut's TEXT, its FRAMES, an end frame

    and then padding. Without ``prompt_cuts`` it has only the last three. A batch has:

    - ``text_ids``: int64 ``(batch, steps)``, and 0 where there is no text;
    - ``codes``: int64 ``(batch, steps, codebooks)``, raw, and 0 where there is no frame;
    - ``labels``: like ``codes``, and unshifted. They are -100 for text, the prompt, padding and what delays leave open;
    - ``audio_mask`` and ``target_mask``: bool ``(batch, steps)``, true for all frames, and for the cut's own;
    - ``attention_mask``: int64 ``(batch, steps)``, 0 for padding.

    :param tokenizer: a hub name, a ``tokenizer.json`` or its folder, or a tokenizer of transformers.
    :param field: the field that holds the codes.
    :param prompt_cuts: put another clip of the same speaker in front, from among these. They are kept in memory. The
        choice follows from ``seed``, :meth:`set_epoch` and the cut's id. A sampler's limits do not count the prompt.
    :param delays: for each codebook, by how many steps it is late, as in ``range(8)``. Each clip is delayed by itself,
        with its end frame, and grows by the longest delay.
    :param delay_code: fills the places that delays leave open. By default one more than the highest code.
    :param end_code: the end frame has it in every codebook. CSM's is 0.
    :param text_prefix: goes in front of each transcript. CSM has the speaker's number there, as in ``"[0]"``.
    :param text_markers: the tokens before and after each text. CSM's are ``("<|begin_of_text|>", "<|end_of_text|>")``.
    :param mask_prompt: with False, the prompt's frames are labels too, as on CSM's own input path.
    :param max_prompt_duration: take no longer clip as a prompt, in seconds.
    :param one_speaker: as for :class:`VoiceCloningDataset`.
    """

    def __init__(
        self,
        tokenizer: Any,
        field: str = "mimi",
        prompt_cuts: Iterable[Cut] | None = None,
        delays: Sequence[int] | None = None,
        *,
        delay_code: int | None = None,
        end_code: int = 0,
        text_prefix: str = "",
        text_markers: tuple[str, str] | None = None,
        mask_prompt: bool = True,
        max_prompt_duration: float | None = None,
        one_speaker: bool = False,
        seed: int = 0,
    ) -> None:
        self._tokenizer, self._field, self._seed = TextTokenizer(tokenizer), field, seed
        if delays is not None and not (
            np.ndim(delays) == 1 and np.asarray(delays).dtype.kind in "iu" and min(delays) >= 0
        ):
            raise ConfigError(f"delays must be a whole number of at least 0 for each codebook, not {delays!r}.")
        self._delays = None if delays is None else [int(delay) for delay in delays]
        self._delay_code, self._end_code = delay_code, end_code
        self._text_prefix, self._mask_prompt, self._max_prompt_duration = text_prefix, mask_prompt, max_prompt_duration
        self._markers = [self._tokenizer.id_of(token) for token in text_markers or ()]
        if None in self._markers or len(self._markers) not in (0, 2):
            raise ConfigError(f"text_markers must be two tokens of {self._tokenizer.name!r}, not {text_markers!r}.")
        self._codebooks: int | None = None
        self._prompts = None if prompt_cuts is None else SpeakerClips(prompt_cuts, self._check_prompt, one_speaker)

    def undo_delays(self, codes: Any) -> Any:
        """Put one clip's codebooks back in step, as for a decoder.

        ``dataset.undo_delays(batch["codes"][0][batch["target_mask"][0]])[:-1]`` is the first cut's stored codes.

        :param codes: a tensor or an array ``(..., steps, codebooks)``, from the clip's first step.
        :return: the same, shorter by the longest delay. Frames whose late codebooks are missing are left out.
        """
        if self._delays is None:
            return codes
        self._check_delays(codes.shape[-1])
        frames = np.arange(max(codes.shape[-2] - max(self._delays), 0))
        return codes[..., frames[:, None] + self._delays, np.arange(len(self._delays))]

    def _check(self, cut: Cut) -> None:
        self._check_clip(cut)
        self._prompt(cut)

    def _load(self, cut: Cut) -> dict[str, np.ndarray]:
        clips = [*(self._steps(each, is_target=False) for each in self._prompt(cut)), self._steps(cut, is_target=True)]
        return {key: np.concatenate([clip[key] for clip in clips]) for key in clips[0]}

    def _collate(self, items: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        batch = {key: pad([item[key] for item in items], IGNORED if key == "labels" else 0)[0] for key in items[0]}
        lengths = torch.tensor([len(item["codes"]) for item in items])
        masks = {key: batch[key].bool() for key in ("audio_mask", "target_mask")}
        return batch | masks | {"attention_mask": length_mask(lengths, int(lengths.max())).long()}

    def _prompt(self, cut: Cut) -> list[Cut]:
        if self._prompts is None:
            return []
        return [self._prompts.other_than(cut, int(self._generator(self._seed, cut.id).integers(1 << 32)))]

    def _steps(self, cut: Cut, is_target: bool) -> dict[str, np.ndarray]:
        """One clip's part of a row: its text, and then its frames."""
        ids, _ = self._tokenizer.encode(self._text_prefix + transcript(cut))
        text = [*self._markers[:1], *ids, *self._markers[1:]]
        stored = load_usable(cut, self._field).astype(np.int64)
        frames = np.pad(stored, [(0, 1), (0, 0)], constant_values=self._end_code)
        delays = self._delays or [0] * frames.shape[1]

        labels = np.full((len(text) + len(frames) + max(delays), len(delays)), IGNORED)
        for codebook, delay in enumerate(delays):
            labels[len(text) + delay :][: len(frames), codebook] = frames[:, codebook]
        is_audio = np.arange(len(labels)) >= len(text)
        filler: Any = codec_of(cut, self._field).codebook_size if self._delay_code is None else self._delay_code
        return {
            "text_ids": np.pad(np.array(text, np.int64), (0, len(labels) - len(text))),
            "codes": np.where(labels == IGNORED, filler, labels) * is_audio[:, None],
            "labels": labels if is_target or not self._mask_prompt else np.full_like(labels, IGNORED),
            "audio_mask": is_audio,
            "target_mask": is_audio & is_target,
        }

    def _check_clip(self, cut: Cut) -> None:
        transcript(cut)
        codebooks = codec_of(cut, self._field).slots
        check_usable(cut, self._field)
        self.models.check(cut, self._field)
        self._codebooks = self._codebooks or codebooks
        if codebooks != self._codebooks:
            raise DataError(
                f"The codes have {codebooks} codebooks, and those of earlier cuts {self._codebooks}. "
                "Extract all cuts with the same settings."
            )
        self._check_delays(codebooks)

    def _check_prompt(self, cut: Cut) -> None:
        self._check_clip(cut)
        check_duration(cut.duration, self._max_prompt_duration)

    def _check_delays(self, codebooks: int | None) -> None:
        if self._delays is not None and len(self._delays) != codebooks:
            raise ConfigError(f"There are {len(self._delays)} delays for {codebooks} codebooks. Give one for each.")
