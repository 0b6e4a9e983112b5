"""What the manual's examples expect to find in the working folder: small corpora, and stand-ins for models."""

import json
import runpy
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pyarrow
import soundfile
from huggingface_hub import hf_hub_download
from huggingface_hub.hf_api import RepoFile
from lhotse import CutSet
from pyarrow import parquet
from tokenizers import Tokenizer, models, pre_tokenizers

from lhotse_ext import TokenLayout, prepare
from lhotse_ext.models.s3_untrained import write_untrained_chatterbox
from tests.docs.pages import ROOT
from tests.spoken import coded, run, tiny_csm, tokenizer
from tests.support import DEMO_CORPUS, speech
from tests.training.aishell import write_aishell

TINY = "openai/whisper-tiny"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUB_DATASET = "hf-internal-testing/librispeech_asr_dummy"
#: The seconds and the text of each clip. The texts are not what the clips say.
CLIPS = {"LJ001-0001": (1.1, "Why is it blue?"), "LJ001-0002": (0.83, "Air scatters light.")}


def write_stand_ins(folder, snac):
    """Checkpoints at ``folder/owner/name``, for models that the hub may refuse or that are too large.

    Both we and transformers take a folder before a hub name, so no code is patched: the folder is linked into the
    working one. Every other model is the real one.
    """
    _link(folder / "hubertsiuzdak/snac_24khz", [snac / "config.json", snac / "pytorch_model.bin"])
    write_untrained_chatterbox(folder / "ResembleAI/chatterbox")
    _write_orpheus(folder / "unsloth/orpheus-3b-0.1-ft")
    _write_small_language_model(folder / SMALL_MODEL)
    _write_csm(folder / "sesame/csm-1b")
    tiny = [Path(hf_hub_download(TINY, name)) for name in ("config.json", "model.safetensors")]
    for size in ("base", "small", "large-v3"):
        _link(folder / f"openai/whisper-{size}", tiny)
    return folder


def _link(folder, files):
    folder.mkdir(parents=True)
    for file in files:
        (folder / file.name).symlink_to(file)


def _write_orpheus(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    layout = TokenLayout()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=layout.vocab_size, **sizes)).save_pretrained(folder)
    vocabulary = {"<unk>": 0, "<|begin_of_text|>": layout.begin_of_text, "<|eot_id|>": layout.end_of_text}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def _write_csm(folder):
    tiny_csm(codebooks=32, codebook_size=2048).save_pretrained(folder)
    text = tokenizer()
    text.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>"])
    text.save(str(folder / "tokenizer.json"))


def _write_small_language_model(folder):
    """The real tokenizer, with a model that is quick to train."""
    from transformers import LlamaConfig, LlamaForCausalLM

    _link(folder, [Path(hf_hub_download(SMALL_MODEL, name)) for name in ("tokenizer.json", "tokenizer_config.json")])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=49152, **sizes)).save_pretrained(folder)


@contextmanager
def _hub_dataset():
    """Eight of the demo's answers, with the files and columns of the dataset that the tutorial downloads."""
    rows = []
    for line in (DEMO_CORPUS / "pairs.jsonl").read_text().splitlines()[:8]:
        pair = json.loads(line)
        path = DEMO_CORPUS / pair["answer_audio"]
        clip = {"file": f"/data/{path.name}", "audio": {"bytes": path.read_bytes(), "path": path.name}}
        rows.append(clip | {"text": pair["answer"].upper(), "speaker_id": 1272, "chapter_id": 1, "id": pair["id"]})
    snapshot = Path("snapshot").resolve()
    (snapshot / "clean").mkdir(parents=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), snapshot / "clean/validation-00000-of-00001.parquet")
    files = "  data_files:\n  - split: validation\n    path: clean/validation-*\n"
    (snapshot / "README.md").write_text(f"---\nconfigs:\n- config_name: clean\n{files}---\n")
    paths = filter(Path.is_file, snapshot.rglob("*"))
    listing = [RepoFile(path=path.relative_to(snapshot).as_posix(), size=path.stat().st_size, oid="") for path in paths]
    with (
        patch("huggingface_hub.snapshot_download", lambda name, **options: {HUB_DATASET: snapshot}[name]),
        patch("huggingface_hub.HfApi.list_repo_tree", lambda api, name, **options: {HUB_DATASET: listing}[name]),
    ):
        yield


def _ljspeech():
    """As the real one, it names no speaker."""
    folder = Path("LJSpeech-1.1")
    if not folder.exists():
        (folder / "wavs").mkdir(parents=True)
        for number, (name, (seconds, _)) in enumerate(CLIPS.items()):
            soundfile.write(folder / f"wavs/{name}.wav", speech(seconds, 22050, 2 * number + 0.3), 22050)
        (folder / "metadata.csv").write_text("".join(f"{name}|{text}|{text}\n" for name, (_, text) in CLIPS.items()))
    return folder


def _own_table():
    _ljspeech().rename("my-corpus")
    rows = [f"{name}.wav,{text},Read it again\n" for name, (_, text) in (CLIPS | {"lost": (1, "Gone.")}).items()]
    Path("my-corpus/metadata.csv").write_text("".join(["file,script,notes\n", *rows]))


def _pairs():
    clips = [(f"{_ljspeech()}/wavs/{name}.wav", text) for name, (_, text) in CLIPS.items()]
    keys = ("question_audio", "question", "answer_audio", "answer")
    rows = [dict(zip(keys, (*clips[i], *clips[i - 1]), strict=True)) for i in range(len(clips))]
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return Path("pairs.jsonl")


def _manifests(write_corpus):
    corpus = write_corpus()
    for part, cuts in prepare(corpus, f"prepared/{corpus.name}").parts.items():
        cuts.to_file(f"cuts_{part}.jsonl.gz" if part else "cuts.jsonl.gz")


def _extracted():
    run("extract", _ljspeech(), "data/train", "--whisper", TINY, "--snac", "hubertsiuzdak/snac_24khz")


def _with_mimi_codes():
    Path("data/speech").mkdir(parents=True)
    cuts = (coded(Path.cwd(), name, text, round(12.5 * seconds), slots=32) for name, (seconds, text) in CLIPS.items())
    CutSet.from_cuts(cuts).to_file("data/speech/cuts.jsonl.gz")


def _recipe(name, write_corpus, *settings):
    command = runpy.run_path(str(ROOT / "recipes" / name / "prepare.py"))["main"]
    command([f"corpus={write_corpus()}", *settings], standalone_mode=False)


@contextmanager
def _dask_cluster():
    from distributed import LocalCluster

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    files = {
        "local_directory": str(Path.cwd()),
        "scheduler_kwargs": {"scheduler_file": Path("scheduler.json").resolve()},
    }
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **local, **files):
        yield


#: What makes each path that an example may name. A recipe's data comes from its own prepare.py.
FILES = {
    "LJSpeech-1.1": _ljspeech,
    "my-corpus": _own_table,
    "cuts.jsonl.gz": partial(_manifests, _ljspeech),
    "cuts_source.jsonl.gz": partial(_manifests, _pairs),
    "data/train/cuts.jsonl.gz": _extracted,
    "data/speech/cuts.jsonl.gz": _with_mimi_codes,
    "data/aishell_asr/cuts_train.jsonl.gz": partial(_recipe, "aishell_asr", partial(write_aishell, Path())),
    "data/orpheus_tts/cuts.jsonl.gz": partial(_recipe, "orpheus_tts", _ljspeech),
    "data/speech_to_speech/cuts_source.jsonl.gz": partial(
        _recipe, "speech_to_speech", _pairs, f"whisper={TINY}", "aligner=null"
    ),
    "data/voice_cloning/cuts.jsonl.gz": partial(_recipe, "voice_cloning", _ljspeech),
    "data/whisper_finetuning/cuts.jsonl.gz": partial(_recipe, "whisper_finetuning", _ljspeech),
}


def provide(code, stand_ins, stack):
    """Fill the working folder with the stand-ins, and with the inputs that ``code`` names.

    :param stack: an ``ExitStack``, which stops what has to run beside the example.
    """
    for owner in stand_ins.iterdir():
        Path(owner.name).symlink_to(owner)
    for path, make in FILES.items():
        if f'"{path}"' in code:
            make()
    if HUB_DATASET in code:
        stack.enter_context(_hub_dataset())
    if '"scheduler.json"' in code:
        stack.enter_context(_dask_cluster())
