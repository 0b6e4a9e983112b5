data_dir: data/whisper_finetuning
model: openai/whisper-tiny  # a hub name or a transformers folder
language: en                # for the clips that name none
task: transcribe
leading_space: true         # a space before each transcript, as Whisper was trained

prepare:
  corpus: download/LJSpeech-1.1

train:
  output_dir: exp/whisper_finetuning
  max_cuts: 4               # clips in one rank's batch; each is padded to 30 s
  freeze_encoder: false
  tune: whole               # or lora, with a learning_rate near 5.0e-4
  checkpoint_every: 100     # steps; the validation part is transcribed each time
  epochs: 3
  learning_rate: 3.0e-5
  log_every: 1
