"""Whether ``segment`` and its transcriber do on the device what they do on the CPU.

An untrained decoder writes nonsense, which ``segment`` would reject. So this one is made to recite one word.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import soundfile
import torch
import whisper

from benchmarks.gpu import corpus
from benchmarks.gpu.checks import compare
from benchmarks.gpu.trial import Trial
from benchmarks.inputs import speech
from lhotse_ext import segment
from lhotse_ext.models.whisper.vocabulary import Vocabulary
from lhotse_ext.transcription import Transcriber

RATE = 16000
WORD = "Anniversary."
_TOKENS, _WIDTH = 51865, 64


def steps(trial: Trial) -> dict[str, Callable[[str], Iterator[list[str]]]]:
    model = _reciting_whisper(trial)
    return {
        "The transcriber against the CPU": partial(_transcriber, trial, model),
        **({"`segment` against the CPU": partial(_segment, trial, model)} if find_spec("silero_vad") else {}),
    }


def _reciting_whisper(trial: Trial) -> str:
    """A small model in which each position's vector is that of the token that is to follow."""
    torch.manual_seed(0)
    model = whisper.Whisper(whisper.ModelDimensions(80, 1500, _WIDTH, 1, 1, _TOKENS, 448, _WIDTH, 1, 2))
    vocabulary, decoder = Vocabulary("", _TOKENS), model.requires_grad_(False).decoder
    recited = [*vocabulary.prompt("en")[1:], *vocabulary.tokenizer.encode(f" {WORD}"), vocabulary.tokenizer.eot]
    decoder.positional_embedding.zero_()[: len(recited)] = 4 * decoder.token_embedding.weight[recited]
    decoder.ln.weight.fill_(0.25)  # A word that was quite certain would have a score of 0, whatever was heard.
    path = trial.scratch / "reciting.pt"
    torch.save({"dims": vars(model.dims), "model_state_dict": model.state_dict()}, path)
    return str(path)


def _transcriber(trial: Trial, model: str, name: str) -> Iterator[list[str]]:
    """The scores of the languages follow the audio through the whole decoder."""
    clips = trial.clips(RATE, 3)

    def heard(transcriber: Transcriber) -> tuple[list[str], list[np.ndarray]]:
        scores = [np.log(list(each.values())) for each in transcriber.detect_languages(clips)]
        return [each.text for each in transcriber.transcribe(clips)], scores

    _, expected = heard(Transcriber(model, device="cpu"))
    for precision in ("float32", "float16"):
        texts, found = heard(Transcriber(model, device=str(trial.device), precision=precision))
        label = f"{name}, {precision}"
        words = trial.judge(label, set(texts) == {WORD}, f"{texts.count(WORD)} of {len(texts)} texts right")
        yield [label, f"{words}; {compare(trial, label, found, expected, precision)}"]


def _segment(trial: Trial, model: str, name: str) -> Iterator[list[str]]:
    """In the device's default precision, without a text and with one."""
    folder = corpus.new_path(trial)
    for part, text in {"bare": None, "written": f"{WORD.upper()} Chapter two."}.items():
        (folder / part).mkdir(parents=True)
        soundfile.write(folder / part / "talk.wav", np.pad(speech(RATE)[RATE // 2 :][: RATE * 3 // 4], RATE), RATE)
        if text:
            (folder / part / "talk.txt").write_text(text)

    def clips(device: str) -> list[tuple[float, float, str]]:
        options = {"model": model, "device": device, "min_duration": 0.5, "world_size": 1, "progress": False}
        parts = (segment(part, corpus.new_path(trial), **options) for part in sorted(folder.iterdir()))
        return [(cut.start, cut.duration, cut.supervisions[0].text) for cuts in parts for cut in cuts]

    found, expected = clips(str(trial.device)), clips("cpu")
    yield [name, trial.judge(name, found == expected, f"{len(found)} clips, and {len(expected)} on the CPU")]
