import numpy as np
import pytest
import torch
from lhotse import CutSet

from lhotse_ext import CodecFramesDataset, ConfigError, load_field
from tests.spoken import blank_cut, coded, text_ids, tiny_csm, tokenizer, with_field
from tests.support import speech


@torch.no_grad()
def test_csm_has_the_same_loss_as_from_its_own_inputs(tmp_path):
    model, clips, cuts = tiny_csm(), [speech(0.56, 24000, 1), speech(0.3, 24000, 3), speech(0.4, 24000, 5)], []
    texts = ["The sky is blue.", "Yes <s>", "Hello, world!"]
    for number, (samples, text) in enumerate(zip(clips, texts, strict=True)):
        codes = model.codec_model.encode(torch.from_numpy(samples)[None, None]).audio_codes[0].T.numpy()
        assert len(np.unique(codes)) > 3
        cut = blank_cut(tmp_path, f"clip{number}", len(samples) / 24000, text)
        cuts.append(with_field(cut, "mimi", codes, tmp_path, codebook_size=64, frame_shift=0.08))
    options = {"text_prefix": "[0]", "text_markers": ("<s>", "<s>"), "mask_prompt": False}
    batch = CodecFramesDataset(tokenizer(), field="mimi", prompt_cuts=cuts[:1], **options)[cuts[1:]]
    text, audio = model.embed_text_tokens(batch["text_ids"]), model.backbone_model.embed_tokens(batch["codes"])
    vectors = torch.where(batch["audio_mask"][..., None], audio, text)
    ours = model(inputs_embeds=vectors, attention_mask=batch["attention_mask"], labels=batch["labels"])

    plain = tokenizer()
    plain.encode_special_tokens = True  # The second transcript spells one.
    turns = [
        [0, *plain.encode(f"[0]{text}", add_special_tokens=False).ids, 0, *[998] * -(-len(clip) // 1920), 999]
        for text, clip in zip(texts, clips, strict=True)
    ]

    def stack(rows, value=0):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), True, value)

    ids = stack([turns[0] + turn for turn in turns[1:]], -1)
    theirs = model(
        input_ids=ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        input_values=stack([np.concatenate([clips[0], clip]) for clip in clips[1:]])[:, None],
        input_values_cutoffs=torch.tensor([[len(clips[0]), len(clips[0]) + len(clip)] for clip in clips[1:]]),
        labels=ids.masked_fill(ids < 998, -100),
    )
    for name in ("backbone_loss", "depth_decoder_loss"):
        torch.testing.assert_close(ours[name], theirs[name])


def test_delays_shift_each_codebook_and_can_be_undone(tmp_path):
    cut = blank_cut(tmp_path, "a", 0.15, "Yes")
    cut = with_field(
        cut, "own", np.array([[1, 2, 3], [4, 5, 6]], np.int16), tmp_path, codebook_size=9, frame_shift=0.08
    )
    dataset = CodecFramesDataset(tokenizer(), field="own", delays=[0, 1, 3], end_code=8)
    batch, start = dataset[[cut]], len(text_ids("Yes"))
    delayed = torch.tensor([[1, 9, 9], [4, 2, 9], [8, 5, 9], [9, 8, 3], [9, 9, 6], [9, 9, 8]])
    assert batch["text_ids"].tolist() == [text_ids("Yes") + [0] * 6]
    assert torch.equal(batch["codes"][0, start:], delayed)
    assert torch.equal(batch["labels"][0, start:], delayed.masked_fill(delayed == 9, -100))
    assert dataset.undo_delays(delayed[None]).tolist() == [[[1, 2, 3], [4, 5, 6], [8, 8, 8]]]
    assert dataset.undo_delays(delayed[:4].numpy()).tolist() == [[1, 2, 3]]
    with pytest.raises(ConfigError, match="2 delays for 3 codebooks"):
        CodecFramesDataset(tokenizer(), field="own", delays=[0, 1])[[cut]]
    for delays in ([], [0, -1], [0.5], 2):
        with pytest.raises(ConfigError, match="for each codebook"):
            CodecFramesDataset(tokenizer(), delays=delays)


def test_the_prompt_is_another_clip_of_the_speaker_and_changes_with_the_epoch(tmp_path):
    cuts = CutSet.from_cuts(coded(tmp_path, f"clip{frames}", "Yes", frames) for frames in range(2, 8))
    for cut, speaker in zip(cuts, "aaaabc", strict=True):
        cut.supervisions[0].speaker = speaker
    dataset = CodecFramesDataset(tokenizer(), prompt_cuts=cuts, delays=range(8), max_prompt_duration=0.3)
    prompts = set()
    for epoch in range(20):
        dataset.set_epoch(epoch)
        batch = dataset[cuts]
        assert batch.cut_ids == ["clip2", "clip3", "clip4", "clip5"] and list(batch.dropped) == ["clip6", "clip7"]
        for row, name in enumerate(batch.cut_ids):
            own, codes = batch["target_mask"][row], batch["codes"][row]
            assert np.array_equal(dataset.undo_delays(codes[own])[:-1], load_field(cuts[name], "mimi"))
            assert (batch["labels"][row, ~own] == -100).all()
            prompt = dataset.undo_delays(codes[batch["audio_mask"][row] & ~own])[:-1]
            assert np.array_equal(prompt, load_field(cuts[f"clip{len(prompt)}"], "mimi"))
            prompts.add((name, len(prompt)))
    assert prompts == {(f"clip{own}", other) for own in (2, 3, 4, 5) for other in (2, 3, 4) if other != own}
