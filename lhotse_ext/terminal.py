"""Printing. Ids, paths and transcripts come from other people's files, so a terminal must show them as text."""

import logging
import re

import click

# Control characters other than tab and line feed, those that reorder a line, and bytes that were not UTF-8.
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(value: object) -> str:
    """``value`` as text in which whatever a terminal would act on is spelt out, as in ``\\x1b``."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], str(value))


def echo(message: object, *, err: bool = False, color: str | None = None, bold: bool | None = None) -> None:
    """Print a message as text, to standard output or with ``err`` to standard error."""
    text = printable(message)
    click.echo(click.style(text, fg=color, bold=bold) if color or bold else text, err=err)


def length_of_time(seconds: float) -> str:
    """An amount of audio, in hours from one hour up."""
    return f"{seconds / 3600:,.2f} h" if seconds >= 3600 else f"{seconds:,.1f} s"


def print_log() -> None:
    """Print what is logged from now on to standard error, as text."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(levelname)s: %(message)s"))
    logging.basicConfig(handlers=[handler])


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
