# Any key can also be set on the command line, as KEY=VALUE.
data_dir: data/speech_to_speech
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
whisper: openai/whisper-large-v3
store_embeddings: true  # false computes them in train.py. Stored, large-v3's take 461 MB an hour.

prepare:
  corpus: download/pairs.jsonl  # A table of question_audio, question, answer_audio and answer.
  part: null  # The split to train on. By default train, or the only one.
  snac: hubertsiuzdak/snac_24khz
  aligner: facebook/wav2vec2-base-960h  # A Whisper model for other languages; null for no word times.

train:
  output_dir: exp/speech_to_speech
  epochs: 10
  learning_rate: 0.003
  max_source_duration: 60  # Seconds of questions in a batch, padding included.
  max_target_duration: 20  # Seconds of answers. Each is 82 audio ids.
  max_question_duration: 30
  max_length: 4096  # Ids in one answer.
  text_per_turn: 1  # An answer without word times alternates this many text tokens
  frames_per_turn: 2  # with this many frames.
  pack: false  # true joins a batch's pairs into one row without padding.
  width: 64
  layers: 2
