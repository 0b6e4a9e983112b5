"""Each fault is planted in one item of a sound list, and must be the only thing found."""

import math

import pytest
import torch

from lhotse_ext.analysis import analyze
from tests.analysis.kit import found

F, S, T, W = "whisper_features", "snac_tokens", "text_tokens", "word_alignments"


def put(index, value):
    def change(tensor):
        tensor[index] = value(tensor[index]) if callable(value) else value
        return tensor

    return change


def word(index, **values):
    return put(index, lambda entry: {k: v for k, v in (entry | values).items() if v is not None})


def scaled(factor):
    return lambda words: [each | {key: each[key] * factor for key in ("start_frame", "end_frame")} for each in words]


def swapped(tokens):
    """Every slot keeps its share of the tokens, so only a check of each position sees it."""
    tokens[[15, 18]] = tokens[[18, 15]]
    return tokens


FAULTS = [
    ("error", "nan", F, put((22, 1279), math.nan)),
    ("error", "infinity", F, put((0, 0), -math.inf)),
    ("error", "huge_values", F, put((3, 3), 1e30)),
    ("error", "differing_width", F, lambda x: x[:, :768]),
    ("error", "empty_field", F, lambda x: x[:0]),
    ("error", "missing_field", F, lambda x: None),
    ("error", "malformed_field", F, lambda x: x[None]),
    ("error", "malformed_field", F, lambda x: x.long()),
    ("error", "malformed_field", F, lambda x: "features.npy"),
    ("warning", "near_constant", F, lambda x: 5 + x * 1e-4),
    ("warning", "near_constant", F, lambda x: x[:1].expand(9, -1)),
    ("warning", "mixed_dtypes", F, lambda x: x.bfloat16()),
    ("warning", "padded_features", F, lambda x: x.repeat(70, 1)[:1500]),
    ("error", "wrong_slot", S, swapped),
    ("error", "wrong_slot", S, put(0, 128266 + 4096)),
    ("error", "wrong_slot", S, put(-1, 128266 + 6 * 4096 - 1)),
    ("error", "wrong_slot", S, lambda x: x.roll(1)),
    ("error", "out_of_range", S, put(0, 128265)),
    ("error", "out_of_range", S, put(-1, 156938)),
    ("error", "out_of_range", S, put(8, 17)),
    ("error", "out_of_range", S, put(8, -100)),
    ("error", "partial_frame", S, lambda x: x[:-1]),
    ("error", "empty_field", S, lambda x: []),
    ("error", "missing_field", S, lambda x: None),
    ("error", "malformed_field", S, lambda x: x.float()),
    ("error", "malformed_field", S, lambda x: x.reshape(-1, 7)),
    ("error", "malformed_field", S, lambda x: [[1], [2, 3]]),
    ("error", "untrained_weights", "untrained", lambda x: True),
    ("warning", "missing_text", "text", lambda x: " "),
    ("error", "malformed_field", "answer", lambda x: 7),
    ("error", "malformed_field", T, put(2, -1)),
    ("error", "malformed_field", T, lambda x: ["a"]),
    ("error", "text_in_audio_range", T, put(2, 130000)),
    ("warning", "word_tokens_against_text", T, lambda x: x.repeat(2)),
    ("error", "missing_keys", W, word(2, end_frame=None)),
    ("error", "malformed_field", W, word(2, end_frame="17")),
    ("error", "malformed_field", W, lambda x: {"word": "Air"}),
    ("error", "malformed_field", W, word(2, tokens=["bl", "ue"])),
    ("error", "malformed_field", W, word(2, tokens=[4, -100])),
    ("error", "text_in_audio_range", W, word(2, tokens=torch.tensor([4, 130000]))),
    ("error", "bad_word_times", W, word(2, end_frame=3)),
    ("error", "bad_word_times", W, word(0, start_frame=-5)),
    ("error", "bad_word_times", W, word(4, end_frame=math.nan)),
    ("error", "wrong_frame_rate", W, scaled(6.4)),
    ("error", "wrong_frame_rate", W, scaled(1 / 11.71875)),
    ("warning", "low_coverage", W, lambda x: [each | {"start_frame": 1, "end_frame": 2} for each in x]),
    ("warning", "overlapping_words", W, word(2, start_frame=9)),
    ("error", "words_past_end", W, word(4, end_frame=38)),
    ("warning", "words_against_text", "answer", lambda x: x + " And so on."),
]


@pytest.mark.parametrize(("severity", "check", "key", "change"), FAULTS)
def test_a_planted_fault_is_named_with_its_item(items, analyze_items, severity, check, key, change):
    items[3][key] = change(items[3].get(key))
    report = analyze_items(items)
    assert found(report) == {check: (severity, ["3"])}
    assert report.ready == (severity != "error")
    assert check in str(report)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        (S, lambda x: x),
        (S, lambda x: x.tolist()),
        (S, lambda x: put(-1, 156937)(put(0, 128266)(x)).int()),
        (F, lambda x: x.half()),
        (F, lambda x: x.requires_grad_()),
        (F, lambda x: x.T.contiguous().T),
        (T, lambda x: x.tolist()),
        (T, lambda x: None),
        (W, lambda x: []),
        (W, word(2, start_frame=torch.tensor(10), tokens=None)),
    ],
)
def test_sound_lists_have_no_finding(items, analyze_items, key, change):
    assert analyze_items([item | {key: change(item[key])} for item in items]).findings == []


def test_details_give_the_place_and_the_likely_cause(items, analyze_items):
    items[1][S][17] -= 4096
    items[2][W] = scaled(6.4)(items[2][W])
    slot, rate = analyze_items(items).findings
    assert "in frame 2, slot 3, which takes 140554 to 144649" in slot.detail
    assert "75 a second" in rate.detail


def test_the_minority_is_blamed_even_when_it_comes_first(items, analyze_items):
    items[0][F] = items[0][F][:, :384]
    items[0][S] = (items[0][S] - 128266) % 4096
    assert found(analyze_items(items)) == {
        "differing_width": ("error", ["0"]),
        "mixed_offsets": ("error", ["0"]),
        "raw_codes": ("warning", ["0"]),
    }


def test_raw_codes_are_usable_and_their_range_is_checked(items, analyze_items):
    raw = [item | {S: (item[S] - 128266) % 4096} for item in items]
    assert analyze_items(raw).ready
    raw[4][S][9] = 4096
    assert found(analyze_items(raw))["out_of_range"] == ("error", ["4"])


def test_faults_of_the_whole_list(items, analyze_items):
    assert found(analyze_items([])) == {"empty_dataset": ("error", [])}
    everything = list("012345")
    without = analyze_items([{S: item[S]} for item in items])
    assert found(without) == {"missing_field": ("error", everything)}
    transposed = analyze_items([item | {F: item[F][:20].T} for item in items])
    assert found(transposed) == {"unknown_width": ("warning", everything)}
    stuck = analyze_items([item | {S: items[0][S][:7].repeat(30 + i)} for i, item in enumerate(items)])
    assert found(stuck) == {"collapsed_codebook": ("warning", everything)}


def test_long_gaps_token_counts_and_copies(items, analyze_items):
    items[1][S] = items[1][S].repeat(3)
    items[1][W] = word(4, start_frame=80, end_frame=90)(items[1][W])
    items[2] |= {T: list(range(40)), W: None}
    items[3] |= {T: [1], W: None}
    items[5][F] = items[4][F].clone()
    assert found(analyze_items(items)) == {
        "long_gap": ("warning", ["1"]),
        "tokens_against_text": ("warning", ["2", "3"]),
        "duplicate_content": ("warning", ["5"]),
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("今天的天气真的很好。", ["今天", "的", "天气", "真的", "很好"]),
        ("วันนี้อากาศดีมากเลย", ["วันนี้", "อากาศ", "ดี", "มาก", "เลย"]),
    ],
)
def test_scripts_without_spaces_raise_no_false_alarm(items, analyze_items, text, words):
    timed = [{"word": each, "start_frame": 6 * n, "end_frame": 6 * n + 6} for n, each in enumerate(words)]
    items[0] |= {"answer": text, T: list(text.encode()), W: timed}
    report = analyze_items(items)
    assert report.findings == [] and report.parts["target"]["text"]["unspaced"] == 1
    items[0][W] = timed[:2]
    assert found(analyze_items(items)) == {"words_against_text": ("warning", ["0"])}


def test_one_changed_byte_fails_the_checksum(items, analyze_items, tmp_path):
    analyze_items(items)
    content = bytearray((tmp_path / "list.pt").read_bytes())
    content[content.index(items[2][F].numpy().tobytes())] ^= 1
    (tmp_path / "changed.pt").write_bytes(content)
    assert found(analyze(tmp_path / "changed.pt")) == {"damaged_file": ("error", [])}
