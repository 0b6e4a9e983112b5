"""The recipes' own commands on spoken digits. They train on all speakers but the last, and are tested on that one.

python -m benchmarks.recipes DIGITS [RECIPE ...] [--work FOLDER]

DIGITS holds the Free Spoken Digit Dataset's DIGIT_SPEAKER_TAKE.wav. Each recipe takes some minutes of one core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import lhotse_ext
from benchmarks.race import TUNED_MALLOC
from benchmarks.tables import machine, print_table

RECIPES = Path(__file__).parents[1] / "recipes"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
WHISPER = "openai/whisper-tiny"
MOST_SPEAKERS, MOST_TAKES = 4, 8
TRAINING = ["tune=lora", "precision=bfloat16", "learning_rate=0.001", "warmup_steps=20"]


class Clip(NamedTuple):
    audio: str
    digit: int
    speaker: str
    split: str

    @property
    def following(self) -> int:
        return (self.digit + 1) % 10


def read_digits(folder: Path) -> list[Clip]:
    named = [(path, *path.stem.split("_")) for path in sorted(folder.resolve().glob("?_*_*.wav"))]
    speakers = sorted({speaker for _, _, speaker, _ in named})[:MOST_SPEAKERS]
    return [
        Clip(str(path), int(digit), speaker, "test" if speaker == speakers[-1] else "train")
        for path, digit, speaker, take in named
        if speaker in speakers and int(take) < MOST_TAKES
    ]


def write_table(path: Path, rows: Iterable[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_table(path: Path) -> list[dict]:
    return list(map(json.loads, path.read_text().splitlines()))


def run(script: str, work: Path, *settings: str) -> None:
    """What the script prints goes to stderr, so that stdout has only the table."""
    subprocess.run(
        [sys.executable, RECIPES / f"{script}.py", *settings],
        cwd=work,
        env=os.environ | TUNED_MALLOC,
        stdout=sys.stderr,
        check=True,
    )


def share_right(answers: list[dict]) -> str:
    right = sum(answer["text"] == answer["expected"] for answer in answers)
    return f"{right} of {len(answers)} texts right ({right / len(answers):.1%})"


def speech_chat(clips: list[Clip], work: Path) -> str:
    rows = (
        {"audio": clip.audio, "instruction": instruction, "answer": NAMES[digit], "split": clip.split}
        for clip in clips
        for instruction, digit in (("Name the digit.", clip.digit), ("Name the next digit.", clip.following))
    )
    table, shared = write_table(work / "chat.jsonl", rows), [f"whisper={WHISPER}", "system=Listen."]
    run("speech_chat/prepare", work, f"corpus={table}", *shared)
    run("speech_chat/finetune", work, *shared, *TRAINING, "epochs=5", "max_tokens=512")
    run("speech_chat/generate", work, f"input={table}", "part=test", "max_new_tokens=8", "batch_size=32")
    return share_right(read_table(work / "answers.jsonl"))


def speech_to_speech(clips: list[Clip], work: Path) -> str:
    """A second stage, from speech_chat's model. Each split answers a digit with its first recording of the next."""
    first_stage = work.with_name("speech_chat") / "exp/speech_chat/model"
    if not first_stage.is_dir():
        work.with_name("speech_chat").mkdir(exist_ok=True)
        speech_chat(clips, work.with_name("speech_chat"))
    spoken = {(clip.split, clip.digit): clip.audio for clip in reversed(clips)}
    rows = (
        {"question_audio": clip.audio, "question": NAMES[clip.digit], "split": clip.split}
        | {"answer_audio": spoken[clip.split, clip.following], "answer": NAMES[clip.following]}
        for clip in clips
    )
    table, shared = write_table(work / "pairs.jsonl", rows), [f"whisper={WHISPER}", "field=mimi"]
    run("speech_to_speech/prepare", work, f"corpus={table}", "aligner=null", *shared)
    training = ["epochs=3", "max_tokens=420", "pack=true", "checkpoint_every=25"]
    run("speech_to_speech/finetune", work, *shared, *TRAINING, f"model={first_stage}", *training)
    generating = ["part=test", "temperature=0", "max_duration=1.5", "batch_size=40"]
    run("speech_to_speech/generate", work, f"input={table}", *generating)

    taught = write_table(work / "taught.jsonl", ({"audio": spoken["train", n], "text": NAMES[n]} for n in range(10)))
    generated, recorded = (lhotse_ext.score(each, WHISPER, language="en").wer for each in (work / "answers", taught))
    heard = (
        f"{WHISPER} hears {generated:.1%} word errors in their speech, and {recorded:.1%} in the ten taught recordings"
    )
    return f"{share_right(read_table(work / 'answers/metadata.jsonl'))}; {heard}"


def whisper_finetuning(clips: list[Clip], work: Path) -> str:
    """The training speakers' last take chooses the model. The normaliser counts 7 and seven as one word."""

    def row(clip: Clip) -> dict:
        is_last = clip.split == "train" and clip.audio.endswith(f"_{MOST_TAKES - 1}.wav")
        return {"audio": clip.audio, "text": NAMES[clip.digit], "split": "dev" if is_last else clip.split}

    table = write_table(work / "digits.jsonl", map(row, clips))
    run("whisper_finetuning/prepare", work, f"corpus={table}", f"model={WHISPER}")
    training = ["tune=lora", "freeze_encoder=true", "learning_rate=5e-4", "max_cuts=8", "checkpoint_every=9"]
    run("whisper_finetuning/train", work, f"model={WHISPER}", "epochs=1", *training)
    models = (WHISPER, work / "exp/whisper_finetuning/model")
    before, after = (lhotse_ext.score(table, model, language="en", parts=["test"]).wer for model in models)
    return f"{after:.2%} word errors, from the pretrained model's {before:.2%}"


PROOFS: dict[str, Callable[[list[Clip], Path], str]] = {
    "speech_chat": speech_chat,
    "speech_to_speech": speech_to_speech,
    "whisper_finetuning": whisper_finetuning,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"default: all of {', '.join(PROOFS)}")
    parser.add_argument("--work", type=Path, help="keep the data and the models here, and go on from them")
    options = parser.parse_args()
    clips, rows = read_digits(options.digits), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.recipes or PROOFS:
            work = (options.work or Path(scratch)).resolve() / name
            work.mkdir(parents=True, exist_ok=True)
            before = sum(os.times()[:4])
            result = PROOFS[name](clips, work)
            rows.append([f"`{name}`", result, f"{(sum(os.times()[:4]) - before) / 60:.1f}"])
    print(machine())
    print_table(["Recipe", "On the speaker who was held out", "CPU minutes"], rows)


if __name__ == "__main__":
    main()
