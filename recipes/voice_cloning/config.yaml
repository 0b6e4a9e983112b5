data_dir: data/voice_cloning
codec: s3                         # or snac, mimi, or any field of codes that the corpus has
chatterbox: ResembleAI/chatterbox # a hub name or a folder; Turbo's works too
untrained: false                  # true: random stand-ins for Chatterbox's files, to try the recipe without them
prompt_duration: 3.0

prepare:
  corpus: download/LJSpeech-1.1
  snac: hubertsiuzdak/snac_24khz  # for codec: snac
  mimi: kyutai/mimi               # for codec: mimi
  device: auto
  num_jobs: 1

train:
  output_dir: exp/voice_cloning
  prompt: other                   # another clip of the speaker; or self
  one_speaker: false              # true: the clips that name no speaker are all one voice
  max_duration: 60                # seconds of audio in one rank's batch
  width: 128
  layers: 2
  epochs: 10
  learning_rate: 0.002
  warmup_steps: 10
