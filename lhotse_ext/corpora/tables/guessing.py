"""Telling transcripts from speakers and numbers by their values, for columns that have no known name."""

import logging
import re
from difflib import SequenceMatcher
from itertools import combinations, islice
from statistics import fmean

from lhotse_ext.corpora.names import fold, has_audio_suffix
from lhotse_ext.corpora.tables.rows import CorpusTable
from lhotse_ext.errors import DataError
from lhotse_ext.text.transcripts import UNSPACED

_log = logging.getLogger(__name__)
_NUMBER = re.compile(r"[-+]?[\d.,:]+")
_LOCATION = re.compile(r"[/\\]|\w\.[a-z]\w{1,3}$")
_CODE = re.compile(r"[a-z]{2}([-_][A-Za-z]{2})?|[A-Z]{2}")
# Codes of widely spoken languages, and the two more that GPT-SoVITS uses. Any other may be a speaker's initials.
_LANGUAGE = re.compile(
    r"(ar|bn|cs|da|de|el|en|es|fa|fi|fr|he|hi|hu|id|it|ja|ko|nl|no|pl|pt|ro|ru|sv|sw|ta|th|tr|uk|ur|vi|zh|jp|yue)"
    r"([-_][a-z]{2})?",
    re.IGNORECASE,
)


def guess_text(table: CorpusTable, audio: int, taken: set[int]) -> list[int]:
    """The transcript's column in a table without a header, then one to use where that is empty.

    :raises DataError: if no column, or more than one, could be the text.
    """
    columns = {
        column: cells
        for column, cells in table.samples.items()
        if column not in taken and cells and not all(map(has_audio_suffix, cells))
    }
    if not columns:
        raise DataError(f"{table.path}: no column holds transcripts. Add one after the audio file's name.")
    if len(columns) == 1:
        ((column, cells),) = columns.items()
        if len(cells) > 2 and len(set(cells)) == 1 and not is_prose(cells):
            doubt = f"{table.path}: column {table.label(column)} has one value, as a speaker's would"
            if not all(table.samples.values()):
                raise DataError(
                    f"{doubt}, and another column is empty. Fill in the transcripts, or if these are "
                    f"they, pass --column text={column + 1}."
                )
            _log.warning(f"{doubt}. It is taken as the text, since there is no other.")
        return [column]
    prose = [column for column, cells in columns.items() if is_prose(cells)]
    if any(not _repeats(cells) and not _is_numeric(cells) for cells in columns.values()):
        prose = [column for column in prose if not _is_recurring_name(columns[column])]
    for pair in combinations(list(columns)[:10], 2):
        if set(prose) <= set(pair) and _are_versions(table, *pair):
            # LJSpeech: the normalised text comes after the text as printed.
            return sorted(pair, key=lambda column: -abs(column - audio))
    if len(prose) == 1:
        return prose
    if list(columns) == [1, 2] and len(prose) == 2 and _could_be_normalised(columns[1], columns[2]):
        _log.warning(
            f"{table.path}: the text is taken from column {table.label(2)}, as in LJSpeech, although "
            f"column {table.label(1)} says something else. To take that one, pass --column text=2."
        )
        return [2, 1]
    candidates = prose or [c for c, cells in columns.items() if not _is_numeric(cells)] or list(columns)
    if len(candidates) == 1 and not _repeats(columns[candidates[0]]):
        return candidates
    raise DataError(
        f"{table.path} has no header, and the transcripts could be in column "
        f"{' or '.join(map(table.label, prose or columns))}. Choose one with --column text=NUMBER."
    )


def guess_labels(table: CorpusTable, audio: int, taken: set[int]) -> dict[str, list[int]]:
    """Find a speaker and a language among the columns that are not ``taken``."""
    labels = {
        column: cells
        for column, cells in table.samples.items()
        # Values that come before the audio and never recur are ids of some kind.
        if column not in taken and cells and _could_be_speaker(cells) and (column > audio or _repeats(cells))
    }
    roles = {}
    codes = [column for column, cells in labels.items() if all(map(_LANGUAGE.fullmatch, cells))]
    if not codes and (len(labels) > 1 or not all(table.samples[c] for c in range(min(labels, default=0)))):
        # The speaker has another column, even if that is empty, so a code is more likely a rarer language.
        codes = [column for column, cells in labels.items() if all(map(_CODE.fullmatch, cells))]
    if len(codes) == 1:
        roles["language"] = codes
        del labels[codes[0]]
    if len(labels) == 1:
        roles["speaker"] = list(labels)
        _log.warning(
            f"{table.path} has no header; column {table.label(*labels)} is taken as the speaker. "
            "If it is not, pass --column speaker= to go without."
        )
    elif labels:
        _log.warning(
            f"{table.path}: no speaker is set, since it could be in column "
            f"{' or '.join(map(table.label, labels))}. Choose one with --column speaker=NUMBER."
        )
    return roles


def guess_source_speaker(table: CorpusTable, taken: set[int]) -> list[int]:
    """The column ``source`` if it holds names, as in Orpheus's datasets, and not addresses, files or sentences."""
    for column, name in enumerate(table.names or []):
        cells = table.samples[column]
        if fold(name) != "source" or column in taken or not cells or any(map(_LOCATION.search, cells)):
            continue
        if _could_be_speaker(cells) or (len(cells) <= 20 and all(map(str.isdigit, cells))):
            _log.warning(
                f"{table.path}: column {name!r} is taken as the speaker. "
                "If it is not, pass --column speaker= to go without."
            )
            return [column]
    return []


def resemblance(pairs: list[tuple[str, str]]) -> float:
    """How alike the two texts of a pair are on average, from 0 to 1."""
    ratios = [SequenceMatcher(None, a[:150].lower(), b[:150].lower()).ratio() for a, b in pairs]
    return fmean(ratios) if ratios else 0.0


def is_prose(cells: list[str]) -> bool:
    """Whether most cells are phrases or sentences, and not names, codes or numbers."""
    return bool(cells) and 2 * sum(map(is_phrase, cells)) >= len(cells)


def _are_versions(table: CorpusTable, first: int, second: int) -> bool:
    """Whether two columns hold the same texts, give or take spelled-out numbers and punctuation."""
    pairs = ((row.cell(first), row.cell(second)) for row in table.sound_rows())
    filled = list(islice(filter(all, pairs), 50))
    if filled and 2 * sum(a == b for a, b in filled) >= len(filled):
        return True
    return resemblance(filled) > 0.6


def is_phrase(cell: str) -> bool:
    """Whether a cell reads like words of a sentence, and not like a name or a code."""
    words = cell.split()
    if len(UNSPACED.findall(cell)) > 4 or cell.endswith(tuple("?!。\uff1f\uff01")):
        return True
    is_name = len(words) <= 3 and not any(word[0].islower() for word in words)
    return (len(words) > 1 and not is_name) or (cell.endswith(".") and not cell[-2:].isupper())


def _could_be_normalised(texts: list[str], others: list[str]) -> bool:
    """Whether ``others`` are about as long as ``texts``, or so few that they are given only where they differ."""
    return _length(others) > 0.7 * _length(texts) or 2 * len(others) <= len(texts)


def _length(cells: list[str]) -> float:
    return fmean(map(len, cells))


def _is_numeric(cells: list[str]) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _repeats(cells: list[str]) -> bool:
    return len(set(cells)) <= 0.7 * len(cells)


def _is_recurring_name(cells: list[str]) -> bool:
    return _repeats(cells) and all(len(cell.split()) <= 3 for cell in cells)


def _could_be_speaker(cells: list[str]) -> bool:
    if _is_numeric(cells):  # Speaker numbers recur; durations and counts do not.
        return all(cell.isdigit() for cell in cells) and _repeats(cells)
    if any(map(has_audio_suffix, cells)) or (len(cells) > 20 and len(set(cells)) == len(cells)):
        return False
    return _is_recurring_name(cells) or not is_prose(cells)
