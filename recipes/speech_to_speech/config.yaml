# Any key can also be set on the command line, as KEY=VALUE.
data_dir: data/speech_to_speech
tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
field: snac  # Or mimi, or any field of codes that the answers already have.
stack: 4  # Whisper's frames in one place of finetune.py's model. Run prepare.py again after changing it.
whisper: openai/whisper-large-v3
store_embeddings: true  # false computes them in training. Stored, large-v3's take 461 MB an hour.

prepare:
  corpus: download/pairs.jsonl  # A table of question_audio, question, answer_audio and answer.
  part: null  # The split to train on. By default train, or the only one.
  snac: hubertsiuzdak/snac_24khz
  mimi: kyutai/mimi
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

finetune:
  model: null  # Any causal model of transformers, or what this script has saved. null: the one that tokenizer names.
  output_dir: exp/speech_to_speech_finetuned
  tune: whole  # Or lora, or frozen. The projector and the codes' embeddings always learn.
  epochs: 3
  learning_rate: 2.0e-4
  warmup_steps: 20
  max_tokens: 2000  # Ids in a batch, padding and the questions' places included.
  max_question_duration: 30
  max_length: 4096  # Ids in one pair.
  text_per_turn: 1
  frames_per_turn: 2
  pack: false

generate:
  model: exp/speech_to_speech_finetuned/model
  output: null  # A folder, or for one question a .wav file. null: answers, or answer.wav.
  max_duration: 30  # Seconds of one answer.
  temperature: 0.6  # 0 always takes the likeliest id.
  top_p: 0.95
