"""When each word of a transcript is spoken.

``words`` splits the text. ``ctc`` or ``whisper`` finds where a model hears each word, ``edges`` widens that to the
whole word, and ``cuts`` does so for every supervision of a CutSet.
"""

from lhotse_ext.alignment.cuts import AlignmentReport, align

__all__ = ["AlignmentReport", "align"]
