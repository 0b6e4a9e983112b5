"""What each page says of its examples' results. A check's parameters are variables that the page's code has left."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from lhotse_samplers import SingleCutSampler
from tests.docs.inputs import CLIPS

#: The check of each page that has one.
CLAIMS = {}


def about(page):
    return lambda check: CLAIMS.setdefault(page, check)


@about("README.md")
def a_batch_of_codes_and_a_state_that_loads(batch, loader, state):
    assert [codes.shape[1] for codes in batch] == [7] * len(CLIPS)
    loader.load_state_dict(state)
    assert not list(loader)


@about("docs/tutorial.md")
def the_resumed_run_ends_where_an_unbroken_one_would(report, trainer, new_loader):
    assert report.ready and report.to_dict()["samples"] == 8 and trainer.state.global_step == 6
    unbroken = SingleCutSampler("data/mimi/cuts.jsonl.gz", max_duration=8, shuffle=True, constant_length=True)
    assert len(list(islice(unbroken, 6))) == 6
    saved = json.loads(Path("exp/tutorial/checkpoint-6/sampler_state.json").read_text())
    resumed = new_loader()
    resumed.load_state_dict(saved)
    assert resumed.sampler.remaining_cuts == unbroken.remaining_cuts < unbroken.num_cuts


@about("docs/corpora.md")
def the_chosen_column_and_the_rejected_row(corpus):
    assert list(corpus.parts) == [""]
    assert [cut.supervisions[0].text for cut in corpus.parts[""]] == [text for _, text in CLIPS.values()]
    assert [(each.id, bool(each.reason)) for each in corpus.rejected] == [("lost", True)]


@about("docs/distributed.md")
def every_cut_has_codes(cuts):
    assert [cut.load_snac().shape[1] for cut in cuts] == [7] * len(CLIPS)


@about("docs/analysis.md")
def a_verdict_and_a_page(report):
    assert report.ready and report.to_dict()["samples"] == len(CLIPS) and Path("report.html").is_file()


@about("docs/samplers.md")
def a_finished_run_and_matching_pairs(loader, sampler, source, target):
    sampler.set_epoch(0)
    loader.load_state_dict(torch.load("checkpoint.pt")["loader"])
    assert (sampler.epoch, sampler.remaining_steps) == (2, 0)
    assert list(source.ids) == list(target.ids) and len(source) == len(CLIPS)


@about("docs/training.md")
def a_batch_names_its_rows(batch, problems):
    assert sorted(batch.cut_ids) == list(CLIPS) and batch.dropped == problems == {}


@about("docs/alignment.md")
def words_keep_their_spelling(report):
    words = [[word.symbol for word in cut.supervisions[0].alignment["word"]] for cut in report.cuts]
    assert words == [text.split() for _, text in CLIPS.values()]
    assert (report.aligned, report.kept, report.failed) == (len(CLIPS), 0, {})


@about("docs/exchange.md")
def ids_are_offset_codes(cut, layout, ids):
    assert np.array_equal(ids.reshape(-1, 7), 128266 + 4096 * np.arange(7) + cut.load_snac())
    assert np.array_equal(layout.ids_to_codes(ids), cut.load_snac())


@about("recipes/aishell_asr/README.md")
def stacked_frames_longest_first(batch, segments, texts):
    lengths = batch["input_lens"].tolist()
    assert batch["inputs"].shape == (len(texts), lengths[0], 4 * 80) and lengths == sorted(lengths, reverse=True)
    assert segments.tolist() == [[row, 0, length] for row, length in enumerate(lengths)]
    assert batch["target_lens"].tolist() == [len(text) + 2 for text in texts]


@about("recipes/orpheus_tts/README.md")
def rows_of_markers_text_and_audio(batch, loss):
    assert set(batch) == {"input_ids", "labels", "attention_mask"} and loss.isfinite()
    assert sorted(batch.cut_ids) == list(CLIPS)
    for row in batch["input_ids"].tolist():
        markers = [each for each in row if 128000 <= each < 128263]
        assert markers == [128259, 128000, 128009, 128260, 128261, 128257, 128258, 128262]
    assert torch.equal(batch["labels"] == -100, batch["input_ids"] == 128263)


@about("recipes/speech_to_speech/README.md")
def both_halves_come_back(batch, text_ids, codes):
    assert batch["whisper_features"].dtype == torch.float32 and len(batch["whisper_lens"]) == len(CLIPS)
    assert list(text_ids) == batch["text_tokens"][0, : batch["text_lens"][0]].tolist()
    assert np.array_equal(codes, batch["snac_codes"][0, : batch["snac_lens"][0]])


@about("recipes/voice_cloning/README.md")
def codes_end_in_the_stop_token(batch):
    assert batch["speaker_emb"].shape == (len(CLIPS), 256) and batch["prompt_tokens"].shape == (len(CLIPS), 75)
    assert batch["speech_tokens"][range(len(CLIPS)), batch["speech_token_lens"] - 1].tolist() == [6562] * len(CLIPS)


@about("recipes/whisper_finetuning/README.md")
def thirty_seconds_of_mels_and_a_loss(batch, loss):
    assert batch["input_features"].shape == (len(CLIPS), 80, 3000) and loss.isfinite()
