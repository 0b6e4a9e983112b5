"""The options of a multiple-choice row, which are added to its question so that an answer such as "B" has a meaning."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product, takewhile
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from lhotse_ext.corpora.names import fold
from lhotse_ext.errors import DataError

_ALL_IN_ONE = re.compile("(answer)?(choices|options)(text)?")
_STEMS = ("choice", "choices", "option", "options")
_LABELLED = re.compile(r"\(?(?P<label>[A-Za-z]|\d+(?![.:]\d))[.):、]\s*(?P<text>.+)", re.DOTALL)
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\s*,?""")


def choice_columns(columns: Sequence[str]) -> list[str]:
    """The column that holds all the options, or else a series such as ``choice_a``, ``choice_b`` in its order."""
    by_name = {fold(column): column for column in columns}
    if whole := [column for name, column in by_name.items() if _ALL_IN_ONE.fullmatch(name)]:
        return whole[:1]
    for stem, marks in [*product(_STEMS, (ascii_lowercase, digits, digits[1:])), ("", ascii_lowercase)]:
        if len(series := list(takewhile(by_name.__contains__, (stem + mark for mark in marks)))) > 1:
            return [by_name[name] for name in series]
    return []


def with_choices(question: str, cells: Sequence[Any], answer: str) -> str:
    """The question, and under it its options unless it lists them itself. Those that have no labels get letters.

    :param cells: the row's cells in the :func:`choice_columns`.
    :raises DataError: the options are not texts, or the answer is a number or a letter that none of them has.
    """
    given = _parsed(cells[0]) if len(cells) == 1 else list(cells)
    if not isinstance(given, list):  # A text such as "Ann / Bob" is taken as it is.
        text = typed(given)
        if text:
            _check_number(answer, re.findall(r"\d+", text))
        return question if text in question else f"{question}\n{text}".strip()
    if any(isinstance(each, dict | list) for each in given):
        raise DataError("its choices are not plain texts. Give them as a list of texts.")
    # An empty option keeps its letter, so that those after it keep theirs.
    options = {number: text for number, each in enumerate(given) if (text := typed(each))}
    if not options:
        return question

    if labelled := _own_labels(options):
        lines = list(options.values())
    elif max(options) < len(ascii_uppercase):
        labelled = {ascii_uppercase[number]: text for number, text in options.items()}
        lines = [f"{letter}. {text}" for letter, text in labelled.items()]
    else:
        lines = list(options.values())
    texts = list(labelled.values()) or lines
    if all(_lists(question, text) for text in texts):
        _check_number(answer, [*texts, *re.findall(r"(\d+)[.):]\s", question)])
        return question
    _check_number(answer, [*texts, *labelled])
    if re.fullmatch("[A-Za-z]", answer) and answer.upper() not in map(str.upper, [*texts, *labelled]):
        raise DataError(f"the answer {answer} is not among the choices. Give the text of the right one.")
    return "\n".join([question, *lines]).strip()


def typed(value: Any) -> str:
    """A cell's text."""
    return str(value).strip() if value is not None and value == value else ""  # NaN is an empty cell.


def _parsed(cell: Any) -> Any:
    """A CSV file spells a list as JSON, as Python does, or as NumPy does, which leaves out the commas."""
    if isinstance(cell, str) and (text := cell.strip()).startswith("["):
        for parse, spelling in ((json.loads, text), (ast.literal_eval, _QUOTED.sub(r"\1,", text))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):  # Then it is plain text.
                return parse(spelling)
    return cell


def _own_labels(options: dict[int, str]) -> dict[str, str]:
    """The options' texts by their labels, if those count up as in "(a) Ann", "(b) Bob". "J. S. Bach" has none."""
    labelled = {}
    for number, option in options.items():
        found = _LABELLED.fullmatch(option)
        if not found or found["label"].upper() not in (ascii_uppercase[number : number + 1], str(number + 1)):
            return {}
        labelled[found["label"]] = found["text"]
    return labelled


def _lists(question: str, option: str) -> bool:
    """Whether the question has the option after a label, or as a label if the option is only a letter."""
    is_label = re.fullmatch("[A-Za-z]", option) and re.search(rf"\b{option}[.):]\s", question)
    return bool(is_label or re.search(rf"[.):]\s{re.escape(option)}(?!\w)", question))


def _check_number(answer: str, known: Sequence[str]) -> None:
    """pandas writes 1 as 1.0 in a column that has an empty cell."""
    number = answer.removesuffix(".0")
    if number.isdecimal() and number not in (each.removesuffix(".0") for each in known):
        raise DataError(f"the answer {answer} may count the choices from 0 or from 1. Give its text or its letter.")
