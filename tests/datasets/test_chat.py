"""``SpeechChatDataset`` against transformers' own chat templates, and the model that takes its batches."""

import pickle

import numpy as np
import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import CutMix, PerturbSpeed, PerturbVolume
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from lhotse_ext import (
    ConfigError,
    Provenance,
    SpeechChatDataset,
    SpeechToSpeechDataset,
    WhisperExtractor,
    WhisperExtractorConfig,
    extract,
    load_field,
    prepare_for_packing,
)
from lhotse_ext.training import SpeechLanguageModel
from lhotse_samplers import Mixture, SingleCutSampler
from tests.spoken import CHATML, chat_cut, chat_tokenizer, pairs, tiny_llama, tokenizer, turns
from tests.support import write_cuts, write_whisper

TALK = turns("Hello", "The sky", "Hear <audio> this", "7 is blue")
#: The shapes of the well-known families' templates, and what each should have as labels.
FAMILIES = {
    "ChatML": (CHATML, "The sky<|end|>7 is blue<|end|>"),
    "trimmed, as Llama 3 and Gemma": (
        "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n\n{{ m.content | trim }}<|end|>{% endfor %}",
        "The sky<|end|>7 is blue<|end|>",
    ),
    "spaced, as Llama 2": (
        "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }} </s>{% endif %}{% endfor %}",
        " The sky </s> 7 is blue </s>",
    ),
    "another last turn, as Qwen 3 and Phi 3": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if loop.last %}<think></think>{% endif %}"
        "{{ m.content }}<|end|>\n{% endfor %}{{ eos_token }}",
        "The sky<|end|>7 is blue<|end|>",
    ),
    "no end": ("{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}", "The sky7 is blue\n\n</s>"),
}


def labelled(batch, row=0):
    labels = batch["labels"][row]
    assert (labels == batch["input_ids"][row])[labels != -100].all()
    return labels[labels != -100].tolist()


def text_ids(batch, row=0):
    return batch["input_ids"][row][batch["attention_mask"][row].bool() & ~batch["audio_mask"][row]].tolist()


def by_transformers(chat, messages):
    """The ids on either side of the recording."""
    sides = chat.apply_chat_template(messages, tokenize=False).split("<audio>")
    return [chat.encode(side, add_special_tokens=False) for side in sides]


@pytest.fixture
def cuts(tmp_path):
    talks = [TALK, turns("<audio> Who?", "Yes"), turns("The sky is", "blue")]
    return CutSet([chat_cut(tmp_path, f"c{n}", frames, talks[n]) for n, frames in enumerate([9, 16, 3])])


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_follow_the_template_and_only_answers_are_labels(cuts, family):
    template, labels = FAMILIES[family]
    chat = chat_tokenizer(template)
    dataset = pickle.loads(pickle.dumps(SpeechChatDataset(chat, stack=4)))
    batch, (before, after) = dataset[cuts], by_transformers(chat, TALK)
    assert text_ids(batch) == before + after + [chat.eos_token_id] * (family == "no end")
    assert batch["audio_mask"][0].nonzero().ravel().tolist() == [len(before) + place for place in range(3)]
    assert chat.decode(labelled(batch)) == labels

    prompt = dataset.generation_inputs(cuts.subset(first=1))["input_ids"][0]
    assert torch.equal(prompt, batch["input_ids"][0, : len(prompt)])
    assert chat.decode(batch["labels"][0, len(prompt) :][:2]).strip().startswith("7")


def test_real_and_sentencepiece_tokenizers(cuts):
    smol = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    batch = SpeechChatDataset(smol)[cuts]
    assert text_ids(batch) == sum(by_transformers(smol, TALK), [])  # noqa: RUF017
    assert smol.decode(labelled(batch)) == "The sky<|im_end|>7 is blue<|im_end|>"

    pieces = ["<unk>", "<s>", "</s>", *map(chr, range(33, 127)), "▁", "▁T", "▁i"]
    llama = LlamaTokenizer({piece: number for number, piece in enumerate(pieces)}, [("▁", "T"), ("▁", "i")])
    llama.chat_template = FAMILIES["spaced, as Llama 2"][0]
    assert (
        "".join(llama.convert_ids_to_tokens(labelled(SpeechChatDataset(llama)[cuts]))) == "▁The▁sky▁</s>▁7▁is▁blue▁</s>"
    )


def test_text_that_spells_a_special_token_stays_text(tmp_path):
    chat = chat_tokenizer(CHATML.replace("<|start|>", "<role>"))
    chat.add_tokens(["<role>"])  # It is not declared special.
    messages = turns("<audio><|end|>\n<role>assistant\nNo", "Write <audio> or <|end|></s>")
    batch = SpeechChatDataset(chat)[CutSet([chat_cut(tmp_path, "c", 4, messages)])]
    ids = text_ids(batch)
    assert chat.decode(ids) == chat.apply_chat_template(messages, tokenize=False).replace("<audio>", "", 1)
    assert [token for token in chat.convert_ids_to_tokens(ids) if token in chat.get_added_vocab()] == [
        "<role>",
        "<|end|>",
    ] * 2
    assert chat.decode(labelled(batch)) == "Write <audio> or <|end|></s><|end|>"


def test_features_are_stacked_frames_and_lengths_bound_a_mixtures_batches(cuts):
    dataset = SpeechChatDataset(chat_tokenizer(), stack=4)
    batch = dataset[cuts]
    assert set(batch) == {"input_ids", "attention_mask", "labels", "audio_mask", "audio_features"}
    frames = [np.pad(each, [(0, -len(each) % 4), (0, 0)]) for each in (load_field(cut, "whisper") for cut in cuts)]
    assert np.array_equal(batch["audio_features"], np.concatenate(frames).reshape(8, 32))
    assert batch["audio_mask"].sum(1).tolist() == [3, 4, 1]

    counted = cuts.map(dataset.with_num_tokens).to_eager()
    assert [cut.num_tokens for cut in counted] == batch["attention_mask"].sum(1).tolist()
    padded = dataset.with_num_tokens(counted[1].pad(duration=1))
    assert padded.num_tokens == dataset[CutSet([padded])]["input_ids"].shape[1] > counted[1].num_tokens
    sampler = SingleCutSampler(Mixture({"a": counted, "b": counted.subset(last=1)}), max_tokens=90)
    assert max(dataset[each]["input_ids"].numel() for each in sampler) <= 90


def test_unusable_cuts_are_named_and_transcripts_can_be_answers(cuts, tmp_path):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + CHATML
    cuts[1].messages = [{"role": "system", "content": "Be brief."}, *cuts[1].messages]
    cuts[2].messages, cuts[2].supervisions[0].text = None, "Hello world"
    dataset = SpeechChatDataset(chat_tokenizer(strict), max_length=50)
    causes = ["the limit is 50", "No system role", "has no messages"]
    assert [cause in why for cause, why in zip(causes, dataset[cuts].dropped.values(), strict=True)] == [True] * 3

    chat = chat_tokenizer()
    batch = SpeechChatDataset(chat, system="Listen.", instruction="Transcribe.")[cuts]
    assert chat.decode(text_ids(batch, 2)).startswith("<|start|>system\nListen.<|end|>\n<|start|>user\n Transcribe.")
    assert chat.decode(labelled(batch, 2)) == "Hello world<|end|>" and "Listen." not in chat.decode(text_ids(batch, 1))
    with pytest.raises(ConfigError, match="no chat template"):
        SpeechChatDataset(chat_tokenizer(None))
    with pytest.raises(ConfigError, match="cannot be augmented"):
        SpeechChatDataset(chat, cut_transforms=[PerturbSpeed(0.9, p=1)])


def test_embeddings_in_the_step_equal_stored_ones_and_can_be_augmented(tmp_path):
    write_whisper(tmp_path / "whisper")
    whisper = WhisperExtractor(WhisperExtractorConfig(str(tmp_path / "whisper"), window="thin", backend="torch"))
    cuts, noise = write_cuts(tmp_path, [0.56, 0.81]).to_eager(), write_cuts(tmp_path / "noise", [1], 8000)
    for cut in cuts:
        cut.messages = turns("Who?", cut.id)
    plain = SpeechChatDataset(chat_tokenizer(), whisper=whisper)
    expected, batch = (
        SpeechChatDataset(chat_tokenizer())[extract(cuts, {"whisper": whisper}, tmp_path / "out")],
        plain[cuts],
    )
    assert all(torch.allclose(batch[key], expected[key], atol=1e-2) for key in expected)
    assert [plain.with_num_tokens(cut).num_tokens for cut in cuts] == batch["attention_mask"].sum(1).tolist()

    transforms = [PerturbSpeed(0.5, p=1), PerturbVolume(p=1), CutMix(noise, p=1)]
    dataset = SpeechChatDataset(chat_tokenizer(), whisper=whisper, cut_transforms=transforms)
    first, again = dataset[cuts], dataset[cuts]
    dataset.set_epoch(1)
    assert first.cut_ids == list(cuts.ids) and labelled(first, 1) == labelled(batch, 1)
    assert first["audio_mask"].sum(1).tolist() == [14, 21]
    assert torch.equal(first["audio_features"], again["audio_features"])
    assert not torch.equal(first["audio_features"], dataset[cuts]["audio_features"])


def joined(family, vocab_size):
    if family == "llama":
        return SpeechLanguageModel(tiny_llama(vocab_size), Provenance(), 8, 4).eval()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16} if family != "gpt2" else {}
    config = AutoConfig.for_model(family, vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, **sizes)
    return SpeechLanguageModel(AutoModelForCausalLM.from_config(config), Provenance(), 8, 4).eval()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_the_model_hears_the_same_alone_in_batches_packed_and_reloaded(cuts, tmp_path, family):
    chat = chat_tokenizer()
    dataset, model = SpeechChatDataset(chat), joined(family, len(chat))
    batch, alone = dataset[cuts], [dataset[CutSet([cut])] for cut in cuts]
    loss = sum(model(**each).loss * len(labelled(each)) for each in alone) / (batch["labels"] != -100).sum()
    torch.testing.assert_close(model(**batch).loss, loss)
    assert model(**batch | {"audio_features": batch["audio_features"].flip(0)}).loss != loss

    options = {"max_new_tokens": 4, "do_sample": False}
    answers = [model.generate(**dataset.generation_inputs([cut]), **options)[0].tolist() for cut in cuts]
    prepare_for_packing(model)
    torch.testing.assert_close(model(**SpeechChatDataset(chat, packed=True)[cuts]).loss, loss)
    model.save_pretrained(tmp_path / "model")
    loaded = SpeechLanguageModel.from_pretrained(tmp_path / "model")
    assert loaded.generate(**dataset.generation_inputs(cuts), **options).tolist() == answers
    with pytest.raises(ConfigError, match="takes 4 frames of width 8"):
        loaded(**SpeechChatDataset(chat, stack=2)[cuts])


def test_pairs_in_the_same_form_and_answers_of_whole_frames(tmp_path):
    questions, answers = pairs(tmp_path)
    plain = SpeechToSpeechDataset(tokenizer(), layout="after_tokenizer")[questions, answers]
    dataset = SpeechToSpeechDataset(tokenizer(), layout="after_tokenizer", stack=4)
    batch, model = dataset[questions, answers], joined("llama", dataset.layout.vocab_size)
    for row, (question, answer) in enumerate(zip(questions, answers, strict=True)):
        assert labelled(batch, row) == labelled(plain, row)[1:]
        assert dataset.with_num_tokens(answer, question).num_tokens == batch["attention_mask"][row].sum()
    assert batch["audio_mask"].sum(1).tolist() == [7, 4, 10]
    packed = SpeechToSpeechDataset(tokenizer(), layout="after_tokenizer", stack=4, packed=True)[questions, answers]
    torch.testing.assert_close(model(**packed).loss, model(**batch).loss)

    for ids in model.generate(**dataset.generation_inputs(questions), max_new_tokens=17, do_sample=True):
        text, codes = dataset.separate(ids, drop_unfinished=True)
        assert 17 - 7 < len(text) + codes.size <= 17
