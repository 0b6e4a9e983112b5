"""The rules about transcripts that reading, aligning, batching and analysing must agree on."""

import re

from lhotse import SupervisionSegment
from lhotse.cut import Cut

#: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han: scripts that put no space between words.
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"
)
_OVERHANG_SECONDS = 0.1  # Corpora round their segments' times.


def overhangs(supervision: SupervisionSegment, cut: Cut) -> bool:
    """Whether a supervision reaches so far outside its cut that some of its words may not be heard."""
    return supervision.start < -_OVERHANG_SECONDS or supervision.end > cut.duration + _OVERHANG_SECONDS
