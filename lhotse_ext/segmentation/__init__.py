"""Long recordings into clips that point into them.

Begin with :mod:`.api`, which tells the story of a job, and :mod:`.worker`, which tells that of one recording.
"""

from lhotse_ext.segmentation.api import segment

__all__ = ["segment"]
