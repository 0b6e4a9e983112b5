"""The ``lhotse-ext`` command. This package parses and prints; the work is done elsewhere."""

import signal
from typing import Any

import click

from lhotse_ext.cli import align, analyze, demo, exchange, extract, merge, plan, prepare, score, segment, split
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.terminal import echo, print_log, printable


class _Commands(click.Group):
    """Shows the failures that a user can mend as a message and an exit status, without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (ConfigError, DataError) as error:
            echo(f"Error: {error}", err=True)
            context.exit(error.exit_status)
        except click.ClickException as error:
            error.message = printable(error.message)  # type: ignore[misc]
            raise
        except KeyboardInterrupt:
            echo("\nInterrupted. Run the same command again to go on.", err=True)
            context.exit(128 + signal.SIGINT)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="lhotse-ext")
def main() -> None:
    """Whisper embeddings and codec codes on Lhotse CutSets.

    Exit status: 0 done, 1 the data is not usable, 2 a wrong call.
    """
    print_log()


for command in (
    demo.demo,
    prepare.prepare,
    segment.segment,
    extract.extract,
    align.align,
    analyze.analyze,
    split.split,
    merge.merge,
    plan.plan,
    score.score,
    exchange.export,
    exchange.import_,
    exchange.decode,
    extract.relocate,
):
    main.add_command(command)
