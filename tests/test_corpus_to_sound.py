"""Speech goes from a corpus through Mimi's trained weights to token ids and back, and can still be understood."""

import json
import re

import soundfile
import soxr

from tests.spoken import run, tokenizer
from tests.support import DEMO_CORPUS


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def test_whisper_hears_the_transcripts_in_the_decoded_audio(tmp_path):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    pairs = [json.loads(line) for line in (DEMO_CORPUS / "pairs.jsonl").read_text().splitlines()][:2]
    rows = [
        {"id": pair["id"], "audio": str(DEMO_CORPUS / pair["question_audio"]), "text": pair["question"]}
        for pair in pairs
    ]
    (tmp_path / "corpus.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    tokenizer().save(str(tmp_path / "tokenizer.json"))

    run("extract", tmp_path / "corpus.jsonl", tmp_path / "data", "--mimi", "kyutai/mimi")
    assert "NOT READY" not in run("analyze", tmp_path / "data")
    layout = ["--layout", "after_tokenizer", "--tokenizer", tmp_path / "tokenizer.json"]
    run("export", "orpheus", tmp_path / "data", tmp_path / "rows", "--field", "mimi", *layout)
    run("decode", tmp_path / "rows", tmp_path / "listen")

    processor = WhisperProcessor.from_pretrained("openai/whisper-base")
    whisper = WhisperForConditionalGeneration.from_pretrained("openai/whisper-base")
    for row in rows:
        samples, rate = soundfile.read(tmp_path / f"listen/{row['id']}.wav", dtype="float32")
        assert abs(len(samples) / rate - soundfile.info(row["audio"]).duration) < 1e-3
        features = processor(soxr.resample(samples, rate, 16000), sampling_rate=16000, return_tensors="pt")
        ids = whisper.generate(features.input_features, language="en", max_new_tokens=40)
        heard, written = words(processor.batch_decode(ids, skip_special_tokens=True)[0]), words(row["text"])
        assert sum(word in heard for word in written) >= 0.75 * len(written), heard
