# Any key can also be set on the command line, as KEY=VALUE.
# These decide each sequence's length, so run prepare.py again after changing one.
data_dir: data/orpheus_tts
tokenizer: unsloth/orpheus-3b-0.1-ft
layout: orpheus  # after_tokenizer puts the audio ids after any other tokenizer's vocabulary.
speaker_prefix: false
remove_repeated_frames: false

prepare:
  corpus: download/LJSpeech-1.1
  part: null  # For a corpus of several, the one to train on, such as train.
  snac: hubertsiuzdak/snac_24khz

train:
  output_dir: exp/orpheus_tts
  epochs: 10
  learning_rate: 0.003
  max_tokens: 2000  # Ids in a batch, padding included. A second of speech is 82.
  max_length: 8192  # Ids in one sequence.
  mask_prompt: false
  width: 64
  layers: 2
