"""Batches for fine-tuning transformers' ``WhisperForConditionalGeneration``, from cuts or Hugging Face rows."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from lhotse.cut import Cut

from lhotse_ext.audio.cut_audio import read_cut, read_file
from lhotse_ext.audio.samples import resample, to_mono
from lhotse_ext.datasets.batching import IGNORED, Batch, CutDataset, check_audio, check_duration, check_length, pad
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.transcripts import check_text, transcribed, transcript
from lhotse_ext.models.mel import SAMPLING_RATE, WHISPER_FRAMES, WHISPER_SAMPLES, write_whisper_input
from lhotse_ext.models.sources import ModelSource
from lhotse_ext.models.text_tokenizer import load_tokenizer

_REMEDY = "Pass a hub name such as openai/whisper-tiny, or a folder with a Whisper model's config and tokenizer."

_ENGLISH_ONLY_END = 50256  # This is GPT-2's end token. The multilingual vocabulary is one token longer.
# Whisper's tokenizers differ in which of these they know, and spell the others out as text.
_TAG = re.compile(r"<\|[^|<>]*\|>")
_TEXT_COLUMNS = ("transcription", "sentence", "text")


class WhisperFinetuningDataset(CutDataset):
    """Gives what ``WhisperProcessor`` and a correct collator give, but computes no features for the padding.

    It is indexed by a batch of cuts or of Hugging Face rows (``audio``, ``transcription``). Calling it does the
    same, so it also serves as a ``collate_fn`` or ``data_collator``. A batch has:

    - ``input_features``: float32 ``(batch, mels, 3000)``;
    - ``labels``: int64 ``(batch, tokens)``: language, task, no-timestamps, the text and one end token, then -100.

    A clip over 30 s or a label over 448 tokens is refused, never shortened. So is an empty transcript, and one with a
    tag such as ``<|0.00|>``.

    :param model: a hub name or a transformers folder. Its weights are not read.
    :param language: a code or name, for the clips whose supervision or row has no ``language`` of its own.
    :param leading_space: start each transcript with one space, as Whisper's own training data does. Without it the
        first token is one that the pretrained model finds very unlikely. ``False`` gives the labels of
        ``WhisperProcessor``.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        language: str | None = None,
        task: Literal["transcribe", "translate"] = "transcribe",
        *,
        leading_space: bool = True,
    ) -> None:
        source = ModelSource(os.fspath(model), _REMEDY)
        config = source.json("config.json") or {}
        bins = config.get("num_mel_bins") or (source.json("preprocessor_config.json") or {}).get("feature_size")
        if not bins:
            raise source.error("neither config.json nor preprocessor_config.json gives its number of mel bins")
        self._bins: int = bins
        self._max_tokens: int = config.get("max_target_positions", 448)
        self._leading_space = leading_space
        self._labels = WhisperLabels(source, language, task)

    def __call__(self, rows: Any) -> Batch:
        return self[rows]

    def _examples(self, cuts: Any) -> Iterator[tuple[str, tuple[Any, ...]]]:
        for number, item in enumerate(_as_rows(cuts)):
            clip = DatasetRow(item, number) if isinstance(item, Mapping) else item
            yield clip.id, (clip,)

    def _check(self, clip: "Cut | DatasetRow") -> None:
        check_length(len(self._label(clip)), self._max_tokens, "label")
        if not isinstance(clip, DatasetRow):
            check_audio(clip)
        check_duration(clip.duration, WHISPER_SAMPLES / SAMPLING_RATE)

    def _load(self, clip: "Cut | DatasetRow") -> tuple[np.ndarray, list[int]]:
        if isinstance(clip, DatasetRow):
            return clip.samples(SAMPLING_RATE), self._label(clip)
        return read_cut(clip, [SAMPLING_RATE])[SAMPLING_RATE], self._label(clip)

    def _collate(self, items: list[tuple[np.ndarray, list[int]]]) -> dict[str, Any]:
        features = torch.empty(len(items), self._bins, WHISPER_FRAMES)
        for (samples, _), row in zip(items, features, strict=True):
            write_whisper_input(samples, row)
        # The end token is also the padding token, so the padding is marked by length and not by value.
        return {"input_features": features, "labels": pad([label for _, label in items], IGNORED)[0]}

    def _label(self, clip: "Cut | DatasetRow") -> list[int]:
        if isinstance(clip, DatasetRow):
            text, language = check_text(clip.text), clip.language
        else:
            text = transcript(clip)
            language = self._labels.one_language(each.language for each in transcribed(clip))
            if len(clip.supervisions) == 1:  # A space in front changes the first token, so it is kept.
                text = clip.supervisions[0].text
        return self._labels.encode(f" {text.lstrip()}" if self._leading_space else text, language)


class WhisperLabels:
    """A label is the language, the task, no-timestamps, the text and the end. The model adds the start token.

    English-only models have no language or task token.
    """

    def __init__(self, source: ModelSource, language: str | None, task: str) -> None:
        from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE

        self._tokenizer = load_tokenizer(source.name).tokenizer
        self._end, self._no_timestamps = self._id("endoftext"), self._id("notimestamps")
        if self._end is None or self._no_timestamps is None:
            raise source.error("its tokenizer is not Whisper's")
        self.multilingual = self._end != _ENGLISH_ONLY_END
        codes = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE
        known = [code for code in LANGUAGES if self._id(code) is not None] if self.multilingual else ["en"]
        self._codes = {name: code for name, code in codes.items() if code in known}

        tasks = ("transcribe", "translate") if self.multilingual else ("transcribe",)
        if task not in tasks:
            raise ConfigError(f"For {source.name!r}, task must be {' or '.join(tasks)}, not {task!r}.")
        self._task, self._language = self._id(task), language
        try:
            self._prefix(language or "en")
        except DataError as error:
            raise ConfigError(str(error)) from None

    def encode(self, text: str, language: str | None) -> list[int]:
        """The label for ``text``. The clip's own ``language`` wins over the one that was set for the dataset."""
        if tag := _TAG.search(text):
            raise DataError(
                f"The transcript holds the tag {tag[0]!r:.40}, but it may hold no timestamp, no-speech, language, "
                "start or end token. Leave only the words in it, or remove the clip."
            )
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [*self._prefix(language or self._language), self._no_timestamps, *ids, self._end]

    def one_language(self, languages: Iterable[str | None]) -> str | None:
        """The language of a cut whose supervisions have these."""
        named = {self._code(str(each)) or each: each for each in languages if each}
        if len(named) > 1:
            raise DataError(
                f"The cut has the languages {' and '.join(map(str, named))}, and a label has one. "
                "Use cuts.trim_to_supervisions(), or remove the cut."
            )
        return next(iter(named.values()), None)

    def _code(self, language: str) -> str | None:
        name = language.strip().lower()
        return self._codes.get(name) or self._codes.get(re.split("[-_ ]", name)[0])  # zh-CN, Mandarin Chinese.

    def _prefix(self, language: str | None) -> list[int]:
        if not language and self.multilingual:
            raise DataError('The clip has no language. Give it one, or set one for such clips, as in language="en".')
        code = self._code(str(language or "en"))
        if code is None and self.multilingual:
            raise DataError(
                f"This model has no language {language!r}. Write it as a code or name, such as de or German. For a "
                "language that Whisper lacks, give the clips that of a related one."
            )
        if code is None:
            raise DataError(f"This model is English-only. For the language {language!r}, use a multilingual one.")
        return [self._id(code), self._task] if self.multilingual else []

    def _id(self, token: str) -> Any:
        """The id of ``<|token|>``, or None if the vocabulary lacks it."""
        return self._tokenizer.token_to_id(f"<|{token}|>")


def _as_rows(batch: Any) -> Iterable[Any]:
    """The items of ``batch``, which may also be one row, or the dict of columns that slicing a dataset gives."""
    if not isinstance(batch, Mapping):
        return batch
    if not isinstance(batch.get("audio"), list | np.ndarray):
        return [batch]
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


class DatasetRow:
    """One row of a Hugging Face dataset, whose audio is decoded when first needed.

    ``audio`` is a dict of ``array`` and ``sampling_rate``, a dict of ``bytes`` or ``path``, a path, or the
    decoder that ``datasets`` 4 gives.

    :param number: its place in the batch, which names it if it has no ``id``.
    """

    def __init__(self, values: Mapping[str, Any], number: int) -> None:
        column = next((name for name in _TEXT_COLUMNS if name in values), None)
        if column is None or "audio" not in values:
            raise ConfigError(
                f"Rows need the columns 'audio' and 'transcription', and these have {list(values)}. Rename "
                "them; with transformers' Trainer, also set remove_unused_columns=False."
            )
        # The number is always part of the name, because some datasets, such as FLEURS, repeat their ids.
        self.id = f"row {number} ({values['id']})" if "id" in values else f"row {number}"
        # A class label, as VoxPopuli has, is a number whose meaning the row does not tell.
        languages = (values.get(name) for name in ("language", "locale"))
        self.language = next((each for each in languages if each and isinstance(each, str)), None)
        self.text, self._audio = values[column], values["audio"]

    @property
    def duration(self) -> float:
        samples, rate = self._decoded
        return len(samples) / rate

    def samples(self, sampling_rate: int) -> np.ndarray:
        samples, rate = self._decoded
        return samples if rate == sampling_rate else resample(samples, rate, sampling_rate)

    @cached_property
    def _decoded(self) -> tuple[np.ndarray, int]:
        audio: Any = {"path": self._audio} if isinstance(self._audio, str | os.PathLike) else self._audio
        if hasattr(audio, "get_all_samples"):
            try:
                decoded = audio.get_all_samples()
            except RuntimeError as error:
                raise DataError(f"The audio cannot be decoded ({error}). Replace it, or remove the row.") from error
            return to_mono(decoded.data), decoded.sample_rate
        if isinstance(audio, Mapping) and audio.get("array") is not None:
            if (audio.get("sampling_rate") or 0) <= 0:
                raise DataError("The audio has no sampling_rate beside its array. Add it.")
            return to_mono(audio["array"]), int(audio["sampling_rate"])
        if isinstance(audio, Mapping) and (audio.get("bytes") or audio.get("path")):
            return read_file(audio.get("bytes") or os.fspath(audio["path"]))
        raise DataError(f"The audio is {audio!r:.40}. Give a path, or its array and sampling_rate.")
