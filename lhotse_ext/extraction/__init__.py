"""Running extractors over a corpus into an output folder, on any number of workers, restartably.

This package only schedules work; :mod:`lhotse_ext.store` knows what the folder holds. Every array is stored under a
key that is a digest of its audio, in a folder named after a digest of its settings. Workers therefore need no
coordination: doing something twice is harmless, and what is committed is never done again.
"""

from lhotse_ext.extraction.api import extract
from lhotse_ext.store.relocation import relocate

__all__ = ["extract", "relocate"]
