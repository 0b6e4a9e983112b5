from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from lhotse import CutSet
from lhotse.cut import Cut

from lhotse_ext import VoiceCloningDataset
from lhotse_ext.datasets.batching import IGNORED
from lhotse_ext.training import TokenModel, TrainingConfig, all_cuts, read_held_out, read_splits, script, train
from lhotse_samplers import Mixture, SingleCutSampler


@dataclass(kw_only=True)
class Config(TrainingConfig):
    data_dir: Path
    part: str | None = None
    mixture: Path | None = None
    codec: str = "s3"
    chatterbox: str = "ResembleAI/chatterbox"
    untrained: bool = False
    prompt: Literal["self", "other"] = "other"
    prompt_duration: float = 3.0
    one_speaker: bool = False
    max_duration: float = 60
    width: int = 128
    layers: int = 2


class VoiceCloner(torch.nn.Module):
    """Reads the speaker embedding, the prompt, the text and a start token, and predicts the speech tokens."""

    def __init__(self, stop_token: int, text_vocab_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.start_token, self.first_text_token = stop_token - 1, stop_token + 1
        self.model = TokenModel(self.first_text_token + text_vocab_size, width, layers, prefix_width=256)

    def forward(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        prompts, texts, speeches = (
            [row[:n] for row, n in zip(batch[f"{name}_tokens"], batch[f"{name}_token_lens"], strict=True)]
            for name in ("prompt", "text", "speech")
        )
        inputs, labels = [], []
        for prompt, text, speech in zip(prompts, texts, speeches, strict=True):
            given = torch.cat([prompt, text + self.first_text_token, text.new_tensor([self.start_token])])
            inputs.append(torch.cat([given, speech]))
            labels.append(torch.cat([torch.full_like(given, IGNORED), speech]))
        padded = (torch.nn.utils.rnn.pad_sequence(rows, True, IGNORED) for rows in (inputs, labels))
        return self.model(*padded, prefix=batch["speaker_emb"][:, None])


@script(Config)
def main(config: Config) -> None:
    """Train a small model to speak a text in a prompt's voice."""

    def data(
        cuts: CutSet | Mixture, voices: Iterable[Cut], shuffle: bool
    ) -> tuple[VoiceCloningDataset, SingleCutSampler]:
        dataset = VoiceCloningDataset(
            config.data_dir / "untrained" if config.untrained else config.chatterbox,
            codec=config.codec,
            prompt_duration=config.prompt_duration,
            prompt_cuts=voices if config.prompt == "other" else None,
            one_speaker=config.one_speaker,
            seed=config.seed,
        )
        return dataset, SingleCutSampler(cuts, max_duration=config.max_duration, shuffle=shuffle, seed=config.seed)

    cuts, dev_cuts = read_splits(config.data_dir, config.part, mixture=config.mixture)
    held_out = read_held_out(config.data_dir, config.part, config.mixture)
    dataset, sampler = data(cuts, (cut for cut in all_cuts(cuts) if not held_out.twin_of(cut)), shuffle=True)
    torch.manual_seed(config.seed)
    stop_token = dataset.stop_token(next(iter(all_cuts(cuts))))
    model = VoiceCloner(stop_token, dataset.text_vocab_size, config.width, config.layers)
    validation = None if dev_cuts is None else data(dev_cuts, dev_cuts, shuffle=False)
    train(model, VoiceCloner.__call__, dataset, sampler, config, validation=validation)


if __name__ == "__main__":
    main()
