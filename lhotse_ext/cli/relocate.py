"""``lhotse-ext relocate``."""

from pathlib import Path

import click

from lhotse_ext import extraction


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def relocate(folder: Path) -> None:
    """Mend an extraction folder that was moved or copied.

    Its manifests hold absolute paths. This points them at FOLDER, its present place.
    """
    for manifest in extraction.relocate(folder):
        click.echo(f"Updated {manifest}.")
