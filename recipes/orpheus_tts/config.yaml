# Any key can also be set on the command line, as KEY=VALUE.
# These decide each sequence's length, so run prepare.py again after changing one.
data_dir: data/orpheus_tts
tokenizer: unsloth/orpheus-3b-0.1-ft
field: snac  # Or mimi, or any field of codes that the corpus already has.
layout: null  # orpheus, or after_tokenizer for any other model. null: orpheus for SNAC, else after_tokenizer.
speaker_prefix: false
remove_repeated_frames: false

prepare:
  corpus: download/LJSpeech-1.1
  part: null  # The part to train on. By default train, or the only one.
  snac: hubertsiuzdak/snac_24khz
  mimi: kyutai/mimi

train:
  output_dir: exp/orpheus_tts
  epochs: 10
  learning_rate: 0.003
  max_tokens: 2000  # Ids in a batch, padding included. A second of speech is 82 with SNAC, and 100 with Mimi.
  max_length: 8192  # Ids in one sequence.
  mask_prompt: false
  pack: false  # true joins a batch's sequences into one row without padding.
  width: 64
  layers: 2

finetune:
  model: null  # Any causal model of transformers. null: the one that tokenizer names.
  output_dir: exp/orpheus_finetuned
  epochs: 1
  learning_rate: 5.0e-5
  max_tokens: 2000  # Or auto: the most that fit the memory.
  max_length: 8192
  mask_prompt: false
  pack: false
  tune: whole  # Or lora, or frozen: then only the embeddings of the new ids learn.

generate:
  model: exp/orpheus_finetuned/model
  texts: null  # In place of text: a .txt file with one on each line, or a manifest of cuts.
  output: null  # A .wav file, or a folder, which `lhotse-ext score` reads. null: speech.wav, or for texts, speech.
  batch_size: 8
  speaker: null  # Needed if the model was trained with speaker_prefix.
  max_duration: 30  # Seconds.
  temperature: 0.6  # 0 always takes the likeliest id.
  top_p: 0.95
