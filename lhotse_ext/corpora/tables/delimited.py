"""Pipe, tab, semicolon and comma tables: finding the delimiter, the header and the data rows."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from lhotse_ext.corpora.lines import tidy, tidy_all
from lhotse_ext.corpora.names import fold, has_audio_suffix, meaning_of
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.tables.guessing import resemblance
from lhotse_ext.corpora.tables.records import AudioTest, Splitter
from lhotse_ext.corpora.tables.rows import MAX_COLUMNS, CorpusTable, Row, survey
from lhotse_ext.errors import DataError

DELIMITERS = "\t|;,"  # A tie goes to the one that is rarest in prose.
#: How many rows of titles and export details may come before a header.
MAX_TITLE_ROWS = 30
_HEAD_ROWS = 1000

_log = logging.getLogger(__name__)


def parse_delimited(
    path: Path, lines: Callable[[], Iterator[str]], options: CorpusOptions, exists: AudioTest
) -> CorpusTable:
    """Split a table into its header and rows.

    :param lines: reads the file's lines from its start.
    :param exists: says whether a cell names an audio file that is there, which settles most doubts.
    """

    def is_audio(cell: str) -> bool:
        return has_audio_suffix(cell) or exists(tidy(cell))

    declared = re.fullmatch(r'"?sep=(.)"?\s*', next(lines()), re.IGNORECASE)  # Excel's convention.
    delimiter = options.delimiter or (declared[1] if declared else _infer_delimiter(path, lines(), options, exists))
    splitter = Splitter(lines(), delimiter, options.quoting, is_audio)

    def records(after_line: int, header: list[str] | None = None) -> Iterator[Row]:
        for row in splitter.split(lines()):
            # Files that were joined repeat the header.
            if row.line > after_line and row.cells != header and _is_filled(row):
                yield row

    after_line = 1 if declared else 0
    head = list(islice(records(after_line), _HEAD_ROWS))
    position = _find_header(head, options, is_audio)
    if position is None:
        header = names = None
        after_line = _last_title_line(path, head, is_audio) or after_line
        ends_in_text = delimiter in ",;" and _is_unquoted_prose(records(after_line))
        width = named = 2 if ends_in_text else _usual_width(records(after_line))
    else:
        after_line, header = head[position].line, head[position].cells
        names, width = [tidy(name) for name in header], len(header)
        named = max(count for count, name in enumerate(names, 1) if name)
        ends_in_text = delimiter in ",;" and (meaning_of(names[named - 1]) or ("",))[0].endswith("text")
    if width > MAX_COLUMNS:
        raise DataError(f"{path} has {width:,} columns; the limit is {MAX_COLUMNS:,}. Check its line ends.")

    def rows() -> Iterator[Row]:
        for row in records(after_line, header):
            if ends_in_text and len(row.cells) > named:
                row = _rejoin(row, named, width, delimiter)
            yield _fit(row, width, delimiter)

    return CorpusTable(path, names, width, rows, *survey(rows()), delimiter)


def _infer_delimiter(path: Path, lines: Iterator[str], options: CorpusOptions, exists: AudioTest) -> str:
    head = [line for line in islice(lines, 1000) if line.strip()][:200]

    def evidence(delimiter: str) -> tuple[int, int, int, int]:
        records = Splitter(head, delimiter, options.quoting, has_audio_suffix).split(head)
        rows = [[tidy(cell) for cell in row.cells] for row in records if len(row.cells) > 1]
        found = sum(any(map(exists, cells)) for cells in rows)
        named = max((_count_names(cells, options) for cells in rows[:MAX_TITLE_ROWS]), default=0)
        regular = max(Counter(map(len, rows)).values(), default=0)
        one_word_first = sum(" " not in cells[0] for cells in rows)
        return found, named if named > 1 else 0, regular, one_word_first

    best = max(DELIMITERS, key=evidence)
    if not any(best in line for line in head):
        raise DataError(
            f"{path}: no '|', tab, ';' or ',' separates its fields. A table needs a column of audio files "
            "and one of transcripts. If another character separates them, name it with --delimiter."
        )
    return best


def _count_names(cells: list[str], options: CorpusOptions) -> int:
    """How many different cells are usual column names, or names that the user gave."""
    given = {fold(name) for name in options.columns.values() if isinstance(name, str)}
    return len({fold(cell) for cell in cells if meaning_of(cell) or fold(cell) in given})


def _find_header(rows: list[Row], options: CorpusOptions, is_audio: AudioTest) -> int | None:
    """The header's position in ``rows``, if there is one."""
    if options.header is False or not rows:
        return None
    head = rows[:MAX_TITLE_ROWS]
    first_data = next((i for i, row in enumerate(head) if any(map(is_audio, row.cells))), len(head))
    above = [i for i in range(first_data) if sum(map(bool, map(tidy, head[i].cells))) > 1]
    counts = {i: _count_names(head[i].cells, options) for i in above}
    best = max(reversed(above), key=counts.__getitem__, default=None)
    if best is not None and counts[best] > 1:
        return best
    if options.header or any(isinstance(name, str) for name in options.columns.values()):
        width = _usual_width(rows)
        named = best if best is not None and counts[best] else None
        return next((i for i in above if len(head[i].cells) == width), 0) if named is None else named
    if above and first_data < len(head):
        # Unknown names are a header only if the one over the audio cannot be a missing file's.
        column = next(i for i, cell in enumerate(head[first_data].cells) if is_audio(cell))
        name = head[above[-1]].cell(column)
        all_suffixed = all(has_audio_suffix(row.cell(column)) for row in head[first_data:])
        is_name = meaning_of(name) or fold(name) in ("name", "basename", "utterance", "sample")
        if is_name or (all_suffixed and not re.search(r"[\d./\\]", name)):
            return above[-1]
    return None


def _last_title_line(path: Path, head: list[Row], is_audio: AudioTest) -> int:
    """Where the titles of a table without a header end. They are comments, or lone cells that name no audio."""
    for count, row in enumerate(head[:MAX_TITLE_ROWS]):
        filled = [cell for cell in map(tidy, row.cells) if cell]
        if any(map(is_audio, filled)) or not (len(filled) == 1 or filled[0].startswith("#")):
            for title in head[:count]:
                _log.warning(f"{path}, line {title.line}: skipped as a title: {title.cells[0][:60]!r}")
            return row.line - 1
    return 0


def _usual_width(rows: Iterable[Row]) -> int:
    widths: Counter[int] = Counter()
    last_two: list[tuple[str, str]] = []
    for row in rows:
        if len(row.cells) > 1:
            widths[len(row.cells)] += 1
        if len(row.cells) == 3 and len(last_two) < 100:
            last_two.append((row.cells[1], row.cells[2]))
    width = max(widths, key=lambda count: (widths[count], count), default=1)
    # LJSpeech tables may give the normalised text only where it differs.
    return 3 if width == 2 and resemblance(last_two) > 0.5 else width


def _is_unquoted_prose(rows: Iterable[Row]) -> bool:
    """Whether the rows are like ``a.wav,Yes, please``: two fields, and any later delimiter is punctuation."""
    verdicts = Counter(_continues(row.cells[1], row.cells[2:]) for row in rows if any(row.cells[2:]))
    return verdicts[True] > 0.8 * verdicts.total()


def _continues(text: str, rest: list[str]) -> bool:
    """Whether the delimiters in ``rest`` are spaced like punctuation, unlike the one before ``text``."""
    return any(rest) and all(cell[:1] in ("", " ") for cell in rest) and not text.startswith(" ")


def _rejoin(row: Row, named: int, width: int, delimiter: str) -> Row:
    """Put back together a text in the last named column that should have been quoted."""
    if not _continues(row.cell(named - 1), row.cells[named:]):
        return row
    text = delimiter.join(row.cells[named - 1 :]).removesuffix(delimiter * (width - named))
    return Row(row.line, [*row.cells[: named - 1], text], row.problem)


def _is_filled(row: Row) -> bool:
    return row.cells[0][:1].isalnum() or any(map(tidy, row.cells))


def _fit(row: Row, width: int, delimiter: str) -> Row:
    """Tidy a row's cells, and mark it if it has too many."""
    row.raw, row.cells = row.cells, tidy_all(row.cells)
    if len(row.cells) > width:
        if any(row.cells[width:]) and not row.problem:
            row.problem = (
                f"{len(row.cells)} fields where the table has {width}. If a value holds {delimiter!r}, "
                "enclose it in double quotes, and double the quotes inside it."
            )
        del row.cells[width:]
    return row
