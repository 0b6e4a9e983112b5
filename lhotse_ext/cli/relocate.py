"""``lhotse-ext relocate``."""

from pathlib import Path

import click

from lhotse_ext import extraction


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
def relocate(folder: Path) -> None:
    """Mend the manifests of a folder that was moved or copied.

    Manifests hold absolute paths. This points those in FOLDER, and in the folders within it, at the files that
    moved with them. FOLDER may also be one manifest.
    """
    for manifest in extraction.relocate(folder):
        click.echo(f"Updated {manifest}.")
