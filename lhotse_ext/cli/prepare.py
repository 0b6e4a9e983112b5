"""``lhotse-ext prepare``."""

from pathlib import Path

import click
from lhotse import CutSet

from lhotse_ext.cli.corpus_options import corpus_options, print_rejections
from lhotse_ext.cli.cut_arguments import EXISTING
from lhotse_ext.corpora import CorpusOptions, preparing
from lhotse_ext.store.folder import manifest_path


@click.command()
@click.argument("corpus", type=EXISTING)
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@corpus_options
def prepare(corpus: Path, output_dir: Path, options: CorpusOptions) -> None:
    """Turn a corpus into Lhotse cut manifests.

    CORPUS is a folder or a table: LJSpeech, Common Voice, a delimited or JSON Lines table of clips or of
    question/answer pairs, audio with a .txt or .lab beside each file, or Lhotse recordings and supervisions.
    Its form is inferred; the options override that.

    OUTPUT_DIR gets cuts.jsonl.gz, or cuts_<part>.jsonl.gz for each part, and rejected.jsonl.
    """
    result = preparing.prepare(corpus, output_dir, options=options)
    for part, cuts in result.parts.items():
        click.echo(f"{manifest_path(output_dir, part)}: {_describe(cuts)}")
    print_rejections(result.rejected, output_dir / "rejected.jsonl")


def _describe(cuts: CutSet) -> str:
    """The size of a part, and its first cut so that a wrong column shows at a glance."""
    count, seconds, speakers, example = 0, 0.0, set(), ""
    for cut in cuts:
        count, seconds = count + 1, seconds + cut.duration
        speakers |= {supervision.speaker for supervision in cut.supervisions if supervision.speaker}
        if not example and cut.supervisions:
            text, speaker = cut.supervisions[0].text or "", cut.supervisions[0].speaker
            example = f"\n  first: id {cut.id!r}" + (f", speaker {_shorten(speaker)!r}" if speaker else "")
            example += f", text {_shorten(text)!r}" if text else ", no text"
    length = f"{seconds / 3600:,.1f} h" if seconds >= 3600 else f"{seconds:,.1f} s"
    return f"{_count(count, 'cut')}, {length}" + f", {_count(len(speakers), 'speaker')}" * bool(speakers) + example


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _shorten(text: str) -> str:
    return text if len(text) <= 50 else f"{text[:47]}..."
