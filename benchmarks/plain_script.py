"""Extraction as people write it themselves: ``python -m benchmarks.plain_script CORPUS OUTPUT WHISPER SNAC``."""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
import whisper
from snac import SNAC

corpus, output = map(Path, sys.argv[1:3])
encoder, snac = whisper.load_model(sys.argv[3], "cpu").encoder, SNAC.from_pretrained(sys.argv[4])
output.mkdir()
with torch.inference_mode(), (output / "manifest.jsonl").open("w") as manifest:
    for line in (corpus / "metadata.csv").read_text().splitlines():
        name, text, _ = line.split("|")
        samples, rate = soundfile.read(corpus / "wavs" / f"{name}.wav", dtype="float32")
        clip = soxr.resample(samples, rate, 16000)
        states = encoder(whisper.log_mel_spectrogram(whisper.pad_or_trim(clip))[None])[0, : -(-len(clip) // 320)]
        levels = snac.encode(torch.from_numpy(soxr.resample(samples, rate, 24000))[None, None])
        np.save(output / f"{name}-whisper.npy", states.half().numpy())
        np.save(output / f"{name}-snac.npy", torch.cat(levels, dim=1)[0].short().numpy())
        print(json.dumps({"id": name, "text": text}), file=manifest)
