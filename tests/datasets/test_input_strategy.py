"""Lhotse's own dataset on stored fields."""

import numpy as np
import pytest
from lhotse import CutSet, Fbank, SupervisionSegment
from lhotse.dataset import K2SpeechRecognitionDataset
from lhotse.supervision import AlignmentItem

from lhotse_ext import DataError, StoredField, load_field
from tests.spoken import coded, pairs


def intervals(batch):
    return np.stack([batch["supervisions"][key] for key in ("sequence_idx", "start_frame", "num_frames")], 1).tolist()


def test_embeddings_and_their_supervisions_also_in_truncated_and_padded_cuts(tmp_path):
    half, short, long = pairs(tmp_path)[0]
    spans = [(0.1, 0.205), (0.4, 0.4), (0.799, 0.001)]
    long.supervisions = [SupervisionSegment(str(span), long.recording_id, *span, text="a") for span in spans]
    cuts = [long, short.pad(0.6, direction="left"), half.truncate(offset=0.1), short]
    cuts[2].supervisions = [cuts[2].supervisions[0].trim(0.4)]
    strategy = StoredField("whisper")
    batch = K2SpeechRecognitionDataset(input_strategy=strategy)[CutSet.from_cuts(cuts)]
    assert intervals(batch) == [[0, 5, 11], [0, 20, 20], [0, 39, 1], [1, 14, 16], [2, 0, 20], [3, 0, 16]]
    assert batch["inputs"].shape == (4, 40, 8) and not batch["inputs"][3, 16:].any()
    assert np.array_equal(batch["inputs"][1, 14:30], short.load_whisper())
    assert np.array_equal(batch["inputs"][2, :20], half.load_whisper()[5:])
    assert strategy.supervision_masks(CutSet.from_cuts(cuts)).sum(1).tolist() == [31, 16, 20, 16]


@pytest.mark.parametrize("with_features", [False, True])
def test_codes_and_word_times(tmp_path, with_features):
    cuts = CutSet.from_cuts(coded(tmp_path, str(frames), "Yes", frames) for frames in (9, 6))
    for cut in cuts:
        cut.supervisions[0].alignment = {"word": [AlignmentItem("Yes", 0.16, 0.24)]}
    if with_features:
        cuts = cuts.resample(16000).compute_and_store_features(Fbank(), tmp_path / "features", progress_bar=False)
    batch = K2SpeechRecognitionDataset(input_strategy=StoredField("mimi"))[cuts]
    assert intervals(batch) == [[0, 0, 9], [1, 0, 6]] and (batch["inputs"][1, 6:] == -1).all()
    assert np.array_equal(batch["inputs"][0], load_field(cuts[0], "mimi"))
    assert (batch["supervisions"]["word_start"], batch["supervisions"]["word_end"]) == ([[2], [2]], [[5], [5]])


def test_a_missing_or_stale_field_is_named(tmp_path):
    cuts, _ = pairs(tmp_path)
    for field, each, cause in [("mimi", cuts, "has no field"), ("whisper", cuts.perturb_speed(1.1), "stale")]:
        with pytest.raises(DataError, match=f"pair2.*{cause}"):
            K2SpeechRecognitionDataset(input_strategy=StoredField(field))[each]
