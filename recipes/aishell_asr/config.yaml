data_dir: data/aishell_asr
part: null              # gives the vocabulary, and is trained on; null: train, or the only one

prepare:
  corpus: download/data_aishell

train:
  output_dir: exp/aishell_asr
  m: 4                  # FunASR's variant is m: 7, n: 6, centered: true
  n: 3
  centered: false
  max_duration: 200     # seconds of audio in one rank's batch
  max_clip_duration: 30
  width: 144
  layers: 4
  epochs: 10
  learning_rate: 0.002
  warmup_steps: 100
