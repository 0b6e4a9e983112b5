"""From spoken questions to answers in text and speech, with a model that finetune.py has saved."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer

from lhotse_ext import (
    ConfigError,
    CorpusOptions,
    Provenance,
    Speech,
    SpeechToSpeechDataset,
    TokenLayout,
    decoder_for,
    write_speech,
)
from lhotse_ext.training import Answer, AnswerTally, GenerationConfig, SpeechLanguageModel, input_batches, script

TEXT_TOKENS_PER_SECOND = 12  # More than anyone says.


@dataclass(kw_only=True)
class Config(GenerationConfig):
    input: str
    part: str | None = None
    corpus_options: CorpusOptions | None = None
    output: Path | None
    max_duration: float
    whisper: str | None = None
    codec_model: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_duration <= 0:
            raise ConfigError(f"max_duration must be above 0, not {self.max_duration:g}.")
        source = Path(self.input).expanduser().resolve()
        self.output = self.output or Path("answer.wav" if source.suffix.lower() == ".wav" else "answers")
        if self.output.expanduser().resolve() in (source, source.parent):
            raise ConfigError(f"{self.output} holds the questions. Set output to another place.")


@script(Config, shared=False)
def main(config: Config) -> None:
    """Answer one file, as in input=question.wav output=answer.wav, or a corpus, as in input=pairs part=test."""
    model = SpeechLanguageModel.from_pretrained(config.model)
    trained = getattr(model.config, "spoken_answers", None)
    if trained is None:
        raise ConfigError(f"{config.model} was not trained to speak. Give what this recipe's finetune.py saved.")
    layout, tokenizer = TokenLayout(**trained["layout"]), AutoTokenizer.from_pretrained(config.model)
    whisper = model.extractor(config.whisper, config.device)
    codec = decoder_for(Provenance(trained["codec"]), config.codec_model, config.device)
    dataset = SpeechToSpeechDataset(layout=layout, whisper=whisper, stack=model.stack)
    most_ids = math.ceil(config.max_duration * (layout.slots / codec.frame_shift + TEXT_TOKENS_PER_SECOND))
    model.to(whisper.device)
    tally = AnswerTally()

    def clips() -> Iterator[Speech]:
        torch.manual_seed(config.seed)
        for questions, answers in input_batches(config.input, config.batch_size, config.part, config.corpus_options):
            rows = model.generate(**dataset.generation_inputs(questions) | config.sampling(), max_new_tokens=most_ids)
            for question, given, ids in zip(questions, answers, rows, strict=True):
                text_ids, codes = dataset.separate(ids, drop_unfinished=True)
                text = tokenizer.decode(text_ids, skip_special_tokens=True).strip()
                expected = given and " ".join(each.text or "" for each in given.supervisions)
                tally.add(Answer(question.id, text, expected, finished=layout.end_of_ai in ids))
                # An answer of text alone gets a moment of silence, so that scoring counts its words as missing.
                audio = codec.decode(codes) if len(codes) else np.zeros(codec.sampling_rate // 10, np.float32)
                yield Speech(question.id, audio, codec.sampling_rate, text, {"expected": expected})

    write_speech(config.output, clips(), overwrite=config.overwrite)
    print(f"{tally} Wrote {config.output}.")


if __name__ == "__main__":
    main()
