import numpy as np
import pytest

from lhotse_ext import DataError, TokenLayout
from lhotse_ext.text.tokens import ORPHEUS
from tests.spoken import random_codes

MARKERS = (
    "start_of_human begin_of_text end_of_text end_of_human start_of_ai start_of_speech end_of_speech end_of_ai pad"
)


def test_the_default_ids_are_orpheus():
    markers = [getattr(ORPHEUS, name) for name in MARKERS.split()]
    assert markers == [128259, 128000, 128009, 128260, 128261, 128257, 128258, 128262, 128263]
    assert ORPHEUS.codes_to_ids([[0] * 7]).tolist() == [128266, 132362, 136458, 140554, 144650, 148746, 152842]
    assert ORPHEUS.codes_to_ids(np.full((1, 7), 4095, np.int16))[-1] == 156937 == ORPHEUS.vocab_size - 1


@pytest.mark.parametrize("layout", [ORPHEUS, TokenLayout.after(300), TokenLayout.after(200_000)])
def test_text_and_codes_come_back_from_among_markers_and_padding(layout):
    codes, markers = random_codes(50), [getattr(layout, name) for name in MARKERS.split()]
    text = [0, 17, layout.text_size - 1]
    ids = np.insert(layout.codes_to_ids(codes), [0, 7, 9, 350, 350], [*text, layout.pad, -100])
    assert len(set(markers)) == len(markers) and max(markers) < layout.audio_start
    assert np.array_equal(layout.ids_to_codes([*markers, *ids]), codes)
    assert layout.ids_to_text([*markers, *ids]) == text


@pytest.mark.parametrize(
    ("method", "value", "message"),
    [
        ("codes_to_ids", [[-1] * 7], "Remove any padding"),
        ("codes_to_ids", [[4096] * 7], "between 0 and 4095"),
        ("codes_to_ids", [[0] * 15], r"shape \(frames, 7\)"),
        ("ids_to_codes", [5, 128266, 128267], "position 2 should be a code of slot 1"),
        ("ids_to_codes", [128266, 132362], "has 2 of its 7 ids"),
        ("ids_to_codes", [[128266]], "one sequence"),
        ("check_text", [5, 150_000], "Text id 150000"),
        ("check_text", [128009], "Text id 128009"),
    ],
)
def test_what_would_come_back_wrong_is_refused(method, value, message):
    with pytest.raises(DataError, match=message):
        getattr(ORPHEUS, method)(value)
