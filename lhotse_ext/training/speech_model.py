"""Any causal model of transformers, joined to a projector through which it hears Whisper embeddings."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from lhotse_ext.errors import ConfigError
from lhotse_ext.extractors import WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.extractors.registry import publishable
from lhotse_ext.extras import require
from lhotse_ext.faults.models import difference
from lhotse_ext.files import user_path
from lhotse_ext.models.sources import ModelUnavailableError
from lhotse_ext.store.provenance import Provenance

#: Of ``projector.json`` and the weights beside it.
FORMAT = 1

_SETTINGS, _WEIGHTS = "projector.json", "projector.safetensors"


class SpeechLanguageModel(nn.Module):
    """Takes the batches of :class:`SpeechChatDataset`, or of :class:`SpeechToSpeechDataset` with ``stack``.

    The projector is two linear layers between two layer norms. Its output starts at the size of the language model's
    own embeddings, and takes their place wherever ``audio_mask`` is true.

    :param language_model: a causal model of transformers.
    :param whisper: the provenance of the embeddings that it hears.
    :param width: their width.
    :param stack: the dataset's.
    """

    def __init__(self, language_model: Any, whisper: Provenance, width: int, stack: int) -> None:
        super().__init__()
        self.language_model = language_model
        self.whisper, self.width, self.stack = whisper, width, stack
        table = language_model.get_input_embeddings()
        with torch.no_grad():  # Some models scale what they look up.
            vectors = table(torch.arange(min(1000, len(table.weight)), device=table.weight.device))
        size = vectors.shape[-1]
        first, last = nn.LayerNorm(stack * width), nn.LayerNorm(size)
        nn.init.constant_(last.weight, float(vectors.float().std()))
        layers = first, nn.Linear(stack * width, size), nn.GELU(), nn.Linear(size, size), last
        self.projector = nn.Sequential(*layers).to(vectors.device)

    @property
    def config(self) -> Any:
        """The language model's, which ``Trainer`` looks at."""
        return self.language_model.config

    def gradient_checkpointing_enable(self, *arguments: Any, **options: Any) -> None:
        """Save memory in the language model, as ``Trainer`` asks with ``gradient_checkpointing=True``."""
        self.language_model.gradient_checkpointing_enable(*arguments, **options)

    def forward(
        self,
        input_ids: torch.Tensor,
        audio_features: torch.Tensor,
        audio_mask: torch.Tensor,
        labels: torch.Tensor | None = None,
        **inputs: Any,
    ) -> Any:
        """The language model's output, with the mean ``loss`` if there are ``labels``."""
        vectors = self._embed(input_ids, audio_features, audio_mask)
        return self.language_model(inputs_embeds=vectors, labels=labels, **inputs)

    @torch.no_grad()
    def generate(self, **inputs: Any) -> torch.Tensor:
        """The new ids of each row, given a dataset's ``generation_inputs`` and any options of transformers'."""
        device = self.language_model.device
        inputs = {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
        vectors = self._embed(inputs["input_ids"], inputs.pop("audio_features"), inputs.pop("audio_mask"))
        return self.language_model.generate(inputs_embeds=vectors, **inputs)[:, vectors.shape[1] :]

    def extractor(self, model: str | None = None, device: str = "auto") -> WhisperExtractor:
        """What computes the embeddings that it was trained on.

        :param model: where that Whisper is now, if it was not loaded by a hub name.
        :raises ConfigError: it cannot be found, or has other weights.
        """
        remedy = "Set whisper to the model that it was trained with."
        if not (name := model or self.whisper.model):
            raise ConfigError(f"The model does not record a hub name for its Whisper. {remedy}")
        keys = ("layer", "dtype", "window", "spacing")
        settings = {key: value for key, value in self.whisper.entries.items() if key in keys}
        extractor = WhisperExtractor(WhisperExtractorConfig(str(name), device, **settings))
        try:
            found = Provenance(extractor.provenance())
        except ModelUnavailableError as error:
            raise ConfigError(f"{str(error).partition('. ')[0]}. {remedy}") from error
        if not self.whisper.same_weights(found) or extractor.feature_dim(extractor.sampling_rate) != self.width:
            raise ConfigError(f"{name} is not the Whisper that the model hears. {remedy}")
        return extractor

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Save the language model as transformers does, and the projector beside it. No local path is recorded."""
        folder = user_path(folder)
        self.language_model.save_pretrained(folder)
        save_file(self.projector.state_dict(), folder / _WEIGHTS)
        whisper = publishable(self.whisper).to_dict()
        saved = {"format": FORMAT, "whisper": whisper, "width": self.width, "stack": self.stack}
        (folder / _SETTINGS).write_text(json.dumps(saved, indent=2) + "\n")

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str]) -> "SpeechLanguageModel":
        """Load what :meth:`save_pretrained` has saved, on the CPU and ready to generate."""
        folder = user_path(folder)
        saved, weights = _read_projector(folder)
        transformers = require("transformers", "huggingface", "A language model")
        language_model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model = cls(language_model, Provenance(saved["whisper"]), saved["width"], saved["stack"])
        model.projector.load_state_dict(weights)
        return model.eval()

    def continue_projector(self, name: str | os.PathLike[str]) -> None:
        """Go on with the projector that was saved with the language model ``name``, if it has one.

        :raises ConfigError: that one hears other embeddings.
        """
        if not (folder := user_path(name)).joinpath(_SETTINGS).exists():
            return
        saved, weights = _read_projector(folder)
        change = difference(Provenance(saved["whisper"]), self.whisper)
        if change or (saved["stack"], saved["width"]) != (self.stack, self.width):
            raise ConfigError(
                f"The projector in {folder} takes {saved['stack']} frames of width {saved['width']}, but here "
                f"{change or f'it would get {self.stack} of width {self.width}'}. Use its Whisper and its stack."
            )
        self.projector.load_state_dict(weights)

    def _embed(self, input_ids: torch.Tensor, features: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if features.shape != (int(mask.sum()), self.stack * self.width):
            raise ConfigError(
                f"audio_features are {tuple(features.shape)}, but the batch has {int(mask.sum())} places, and the "
                f"model takes {self.stack} frames of width {self.width} in each. Give the dataset that stack and "
                "Whisper. On several GPUs, start a process for each with torchrun."
            )
        vectors = self.language_model.get_input_embeddings()(input_ids)
        heard = self.projector(features.to(next(self.projector.parameters()).dtype))
        return vectors.masked_scatter(mask[..., None], heard.to(vectors.dtype))


def _read_projector(folder: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    try:
        saved, weights = json.loads((folder / _SETTINGS).read_bytes()), load_file(folder / _WEIGHTS)
    except (OSError, ValueError, SafetensorError) as error:
        raise ConfigError(
            f"{folder} holds no model with a projector ({error}). Run finetune.py, or set model to its output."
        ) from None
    if saved.get("format") != FORMAT:
        raise ConfigError(f"{folder} has format {saved.get('format')!r}, and this release reads {FORMAT}.")
    return saved, weights
