"""The datasets take slots, codebook size and frame rate from a field's provenance."""

import numpy as np
import pytest
from lhotse import CutSet
from lhotse.supervision import AlignmentItem

from lhotse_ext import ConfigError, DataError, OrpheusDataset, SpeechToSpeechDataset, TokenLayout
from lhotse_samplers import Mixture, SingleCutSampler
from tests.spoken import answer, blank_cut, coded, pairs, random_codes, tokenizer

TEXT_SIZE = tokenizer().get_vocab_size()


@pytest.mark.parametrize(("field", "slots", "size"), [("mimi", 8, 2048), ("snac", 15, 4096), ("own", 1, 65536)])
def test_the_default_layout_follows_the_tokenizer_and_the_codes(tmp_path, field, slots, size):
    cut, dataset = coded(tmp_path, "a", "Hello", 40, field, slots, size), OrpheusDataset(tokenizer(), field=field)
    (row,) = dataset[[cut]]["input_ids"]
    assert dataset.layout == TokenLayout.after(TEXT_SIZE, slots, size)
    assert np.array_equal(dataset.layout.ids_to_codes(row), cut.load_custom(field))
    assert (dataset.codec.extractor, dataset.with_num_tokens(cut).num_tokens) == (field, len(row))


def test_snac_gets_orpheus_s_ids_under_any_name_and_another_codec_only_when_asked(tmp_path, caplog):
    mimi, snac = coded(tmp_path, "a", "Hi", 3), coded(tmp_path, "b", "Hi", 3, "codes", 7, 4096, extractor="snac")
    assert OrpheusDataset(tokenizer(), field="mimi")[[mimi]] and not caplog.text
    assert OrpheusDataset(tokenizer(), field="codes").layout_for([snac]) == TokenLayout()
    assert "does not fit Orpheus's ids" in caplog.text
    asked = OrpheusDataset(tokenizer(), field="mimi", layout="orpheus")
    assert asked.layout_for([mimi]) == TokenLayout(slots=8, codebook_size=2048)


def test_a_layout_that_was_handed_out_never_changes(tmp_path):
    wide, bare = coded(tmp_path, "wide", "Hello", 3, slots=16), blank_cut(tmp_path, "bare", 0.2, "Hello")
    early = OrpheusDataset(tokenizer(), field="mimi")
    assert early.layout == TokenLayout.after(TEXT_SIZE, 8, 2048)
    assert "layout_for(cuts)" in early.problems([wide])["wide"] and early.layout.slots == 8
    assert OrpheusDataset(tokenizer(), field="mimi").layout_for([bare, wide]).slots == 16
    with pytest.raises(ConfigError, match="has seen none yet"):
        _ = OrpheusDataset(tokenizer(), field="own").layout
    with pytest.raises(DataError, match=r"No cut has usable codes.*name the field 'mimi'"):
        OrpheusDataset(tokenizer()).layout_for([wide])


def test_embeddings_are_not_taken_for_codes(tmp_path):
    problems = OrpheusDataset(tokenizer(), field="whisper").problems(pairs(tmp_path)[0])
    assert "does not hold a codec's codes" in problems["pair0"]


def test_words_are_interleaved_at_the_codec_s_own_frame_rate(tmp_path):
    target = coded(tmp_path, "pair0", "Hello world", 50, "own", 2, 16, frame_shift=0.02)
    target.supervisions[0].alignment = {"word": [AlignmentItem("Hello", 0, 0.5), AlignmentItem("world", 0.6, 0.3)]}
    dataset = SpeechToSpeechDataset(tokenizer(), field="own")
    batch = dataset[[pairs(tmp_path)[0][0]], [target]]
    (row,) = batch["input_ids"]
    assert (row < TEXT_SIZE).nonzero().ravel().tolist() == [1, 2 + 30 * 2]
    assert np.array_equal(batch["own_codes"][0], target.load_own()) and batch["own_lens"].tolist() == [50]
    assert dataset.with_num_tokens(target).num_tokens == len(row)


def test_cuts_of_a_mixture_may_share_their_ids(tmp_path):
    texts = {"books": "Hello", "calls": "Yes"}
    corpora = {
        name: CutSet.from_cuts(
            [answer(tmp_path, "1", text, random_codes(2)), answer(tmp_path, "2", "", random_codes(2))]
        )
        for name, text in texts.items()
    }
    cuts = [cut for batch in SingleCutSampler(Mixture(corpora), max_cuts=4) for cut in batch]
    dataset = OrpheusDataset(tokenizer(), layout="after_tokenizer")
    batch = dataset[cuts]
    said = [tokenizer().decode(dataset.layout.ids_to_text(row)) for row in batch["input_ids"]]
    assert said == [texts[cut.corpus] for cut in cuts if cut.id == "1"] and sorted(said) == ["Hello", "Yes"]
    assert batch.cut_ids == ["1", "1"] and batch.dropped == dataset.problems(cuts)
    assert list(batch.dropped) == ["2", "2 (2)"] and all(repr(name) in str(batch.dropped) for name in texts)
