"""Answers about recordings, from a model that finetune.py has saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from lhotse_ext import ConfigError, CorpusOptions, SpeechChatDataset
from lhotse_ext.training import Answer, GenerationConfig, SpeechLanguageModel, input_batches, script, write_answers


@dataclass(kw_only=True)
class Config(GenerationConfig):
    input: str
    part: str | None = None
    corpus_options: CorpusOptions | None = None
    instruction: str | None = None
    output: Path
    max_new_tokens: int
    whisper: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_new_tokens < 1:
            raise ConfigError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")


@script(Config, shared=False)
def main(config: Config) -> None:
    """Answer about one file, as in input=a.wav instruction="Who speaks?", or a corpus, as in input=chat part=test.

    Each conversation's last turn is answered. The instruction is for the clips that have no messages.
    """
    model = SpeechLanguageModel.from_pretrained(config.model)
    trained = getattr(model.config, "speech_chat", None)
    if trained is None:
        raise ConfigError(f"{config.model} was not trained to chat. Give what this recipe's finetune.py saved.")
    whisper = model.extractor(config.whisper, config.device)
    instruction = config.instruction or trained["instruction"]
    dataset = SpeechChatDataset(
        config.model, model.stack, whisper=whisper, system=trained["system"], instruction=instruction
    )
    model.to(whisper.device)

    def answers() -> Iterator[Answer]:
        torch.manual_seed(config.seed)
        for cuts, _ in input_batches(config.input, config.batch_size, config.part, config.corpus_options):
            inputs = dataset.generation_inputs(cuts)
            rows = model.generate(**inputs, **config.sampling(), max_new_tokens=config.max_new_tokens)
            for cut, ids in zip(cuts, rows, strict=True):
                text, finished = dataset.decode(ids)
                # A transcript is the answer only to the instruction that the model was trained with.
                is_known = cut.has_custom("messages") or instruction == trained["instruction"]
                yield Answer(cut.id, text, dataset.expected_answer(cut) if is_known else None, finished)

    write_answers(config.output, answers(), overwrite=config.overwrite)


if __name__ == "__main__":
    main()
