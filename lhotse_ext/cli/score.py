"""``lhotse-ext score``: the error rates of a Whisper model on a corpus."""

import json
from pathlib import Path
from typing import Any

import click

from lhotse_ext.analysis import scoring
from lhotse_ext.analysis.redaction import without_secrets
from lhotse_ext.analysis.report import check_report_path
from lhotse_ext.cli.corpus_options import CORPUS, corpus_options
from lhotse_ext.errors import DataError, describe_rejections
from lhotse_ext.files import user_path
from lhotse_ext.terminal import echo
from lhotse_ext.transcription import DEFAULT_MODEL

_SHOWN_CHARACTERS = 300


@click.command()
@click.argument("corpus", type=CORPUS)
@click.option("--model", default=DEFAULT_MODEL, show_default=True, metavar="WHISPER", help="A hub name or a path.")
@click.option("--language", help="Such as de, or auto for Whisper to detect it.  [default: each clip's own]")
@click.option("--part", "parts", multiple=True, metavar="NAME", help="Score only this part. Repeatable.")
@click.option("--worst", type=click.IntRange(min=0), default=10, show_default=True, help="How many clips to list.")
@click.option(
    "--json",
    "json_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the result as JSON; with -, print only that.",
)
@click.option("--overwrite", is_flag=True, help="Let --json replace a file that is not an earlier report.")
@click.option("-d", "--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--precision", default="auto", show_default=True, help="As for extract.")
@corpus_options
def score(corpus: Path, json_file: Path | None, overwrite: bool, **settings: Any) -> None:
    """Transcribe a corpus or a dataset, and compare the result with its text.

    That judges a fine-tuned Whisper, generated speech, or the corpus's own transcripts. Clips that cannot be read are
    named and counted, but are in no rate. If they are the most, the exit status is 1.
    """
    is_printed = json_file == Path("-")
    if json_file and not is_printed:
        check_report_path(user_path(json_file), overwrite)
    result = scoring.score(corpus, **settings)
    if is_printed:
        click.echo(json.dumps(result.to_dict(), indent=2))
    else:
        _print(result)
    if result.unreadable:
        echo(without_secrets(describe_rejections(result.unreadable, None if is_printed else json_file)), err=True)
    if json_file and not is_printed:
        result.write_json(json_file, overwrite=overwrite)
    if len(result.unreadable) > result.total.scored:
        raise DataError("Most clips could not be read, so the rates say little. Mend the causes that are named above.")


def _print(result: scoring.Score) -> None:
    if result.worst:
        echo("The worst clips:", bold=True)
    for clip in result.worst:
        place = f" in {clip.part}" if clip.part else ""
        echo(f"  {clip.id}{place}: {clip.errors.word_errors:,} errors in {clip.errors.words:,} words")
        echo(f"    text:  {_shortened(clip.reference)}\n    heard: {_shortened(clip.hypothesis)}")
    echo("Languages: " + ", ".join(f"{code} ({count:,})" for code, count in result.languages.most_common()))
    if len(result.parts) > 1:
        for name, part in result.parts.items():
            echo(f"{name}: {_summary(part)}")
    echo(_summary(result.total), bold=True)


def _summary(part: scoring.PartScore) -> str:
    left_out = {"unreadable": part.unreadable, "without text": part.without_text}
    notes = "".join(f", {count:,} {kind}" for kind, count in left_out.items() if count)
    rates = f"WER {part.errors.wer:.2%}, CER {part.errors.cer:.2%} in {part.errors.words:,} words; "
    return f"{rates if part.scored else ''}{part.scored:,} of {part.clips:,} clips scored{notes}"


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _SHOWN_CHARACTERS else line[:_SHOWN_CHARACTERS] + "..."
