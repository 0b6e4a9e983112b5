"""Cuts with made-up fields, and a small tokenizer, for the tests of token sequences. No model runs."""

import math
from functools import cache

import numpy as np
import torch
from click.testing import CliRunner
from lhotse import CutSet
from lhotse.supervision import AlignmentItem
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from lhotse_ext.cli import main
from lhotse_ext.store import fields
from lhotse_ext.store.shards import store_arrays
from tests.support import write_cut

FRAME = 2048 / 24000
TEXTS = ["Hello, world!", "The sky is blue.", "Yes"]


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["Hello world The sky is blue"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str()


def tokenizer():
    """Byte-level, and it adds a start token unless told not to, as Llama 3's does."""
    return Tokenizer.from_str(_trained())


CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def chat_tokenizer(template=CHATML):
    """The same tokenizer in transformers' form, with a chat template."""
    from transformers import PreTrainedTokenizerFast

    chat = PreTrainedTokenizerFast(tokenizer_object=tokenizer(), bos_token="<s>", chat_template=template)
    chat.add_special_tokens({"eos_token": "</s>", "additional_special_tokens": ["<|start|>", "<|end|>"]})
    return chat


def turns(*contents):
    """A conversation in which the user and the assistant take turns."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def chat_cut(folder, cut_id, frames, messages):
    cut = blank_cut(folder, cut_id, (frames - 0.5) / 50, None)
    cut.messages = messages
    return with_field(cut, "whisper", np.random.default_rng(frames).normal(size=(frames, 8)).astype(np.float16), folder)


def text_ids(text):
    return tokenizer().encode(text, add_special_tokens=False).ids


def with_field(cut, name, array, folder, **info):
    path = folder / f"{name}-{len(list(folder.glob('*.h5')))}.h5"
    store_arrays(path, {"array": array})
    shift = {"whisper": 0.02, "snac": FRAME}.get(name)
    return fields.attach(cut, name, path, "array", array.shape, {"extractor": name, "frame_shift": shift, **info})


def blank_cut(folder, cut_id, duration, text):
    path = folder / f"{len(list(folder.glob('*.wav')))}.wav"
    cut = write_cut(path, np.zeros(round(duration * 24000)), 24000, cut_id)
    cut.supervisions[0].text, cut.supervisions[0].speaker = text, "tara"
    return cut


def answer(folder, cut_id, text, codes, words=(), **info):
    """:param words: ``(word, start, end)`` in frames."""
    cut = blank_cut(folder, cut_id, (len(codes) - 0.7) * FRAME, text)  # Lhotse would round the last frame away.
    if words:
        items = [AlignmentItem(word, start * FRAME, (end - start) * FRAME) for word, start, end in words]
        cut.supervisions[0].alignment = {"word": items}
    return with_field(cut, "snac", np.array(codes, np.int16), folder, **info)


def coded(folder, cut_id, text, frames, field="mimi", slots=8, codebook_size=2048, frame_shift=0.08, **info):
    """A cut with random codes of any codec, by default of Mimi's shape."""
    cut = blank_cut(folder, cut_id, (frames - 0.5) * frame_shift, text)
    codes = np.random.default_rng(frames).integers(0, codebook_size, (frames, slots), np.int32)
    return with_field(cut, field, codes, folder, codebook_size=codebook_size, frame_shift=frame_shift, **info)


def tiny_llama(vocab_size, **options):
    """Its weights are large enough for every position to depend clearly on those before it."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, initializer_range=0.3, **sizes, **options))


def tiny_csm(codebooks=4, codebook_size=64):
    """Untrained, with a small untrained Mimi inside."""
    from transformers import CsmConfig, CsmForConditionalGeneration

    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    layers |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    codes = {"num_codebooks": codebooks, "vocab_size": codebook_size + 3, "initializer_range": 0.3}
    mimi = {"model_type": "mimi", "num_filters": 2, "num_quantizers": codebooks, "codebook_size": codebook_size}
    mimi |= {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "upsample_groups": 16}
    torch.manual_seed(0)
    config = CsmConfig(
        **layers | codes,
        depth_decoder_config=layers | codes | {"backbone_hidden_size": 16},
        codec_config=layers | mimi,
        text_vocab_size=1000,
        audio_token_id=998,
        audio_eos_token_id=999,
        pad_token_id=0,
        bos_token_id=0,
    )
    model = CsmForConditionalGeneration(config).eval()
    for name, buffer in model.codec_model.named_buffers():
        if name.endswith("embed_sum"):  # With the usual zeros, every frame would get code 0.
            buffer.normal_()
    return model


def random_codes(frames, seed=0):
    return np.random.default_rng(seed).integers(0, 4096, (frames, 7)).astype(np.int16)


def pairs(folder):
    """Three pairs. The first two answers have word times."""
    words = [
        [("Hello,", 1, 3), ("world!", 4, 6)],
        [("THE", 0, 1), ("SKY", 1, 3), ("", 3, 5), ("IS", 5, 6), ("BLUE", 6, 9)],
        [],
    ]
    questions, answers = [], []
    for number, (duration, frames) in enumerate([(0.5, 7), (0.31, 9), (0.8, 4)]):
        features = np.random.default_rng(number).normal(size=(math.ceil(duration * 50), 8)).astype(np.float16)
        question = blank_cut(folder, f"pair{number}", duration, f"Question {number}?")
        questions.append(with_field(question, "whisper", features, folder))
        answers.append(answer(folder, question.id, TEXTS[number], random_codes(frames, number), words[number]))
    return CutSet.from_cuts(questions), CutSet.from_cuts(answers)


def run(*arguments, status=0):
    """``lhotse-ext`` in this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output
