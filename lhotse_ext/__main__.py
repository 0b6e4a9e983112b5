"""``python -m lhotse_ext``, which is how torchrun starts the command."""

from lhotse_ext.cli import main

if __name__ == "__main__":
    main(prog_name="lhotse-ext")
