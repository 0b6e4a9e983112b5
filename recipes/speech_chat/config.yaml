# Any key can also be set on the command line, as KEY=VALUE.
# These decide each row's length, so run prepare.py again after changing one.
data_dir: data/speech_chat
model: HuggingFaceTB/SmolLM2-135M-Instruct  # Any causal model with a chat template, or what finetune.py has saved.
whisper: openai/whisper-large-v3
store_embeddings: true  # false computes them in finetune.py. Stored, large-v3's take 461 MB an hour.
stack: 4  # Whisper's frames in one place of the language model. A second has 50.
system: null  # The system message of the conversations that have none.
instruction: null  # What is asked about a clip without messages. Its transcript is then the answer.

prepare:
  corpus: download/chat.jsonl  # A table of audio and messages, or of audio, instruction and answer.
  part: null  # The split to train on. By default train, or the only one.

finetune:
  output_dir: exp/speech_chat
  tune: frozen  # Or lora, or whole. The projector always learns.
  epochs: 3
  learning_rate: 0.001  # About 2.0e-4 suits lora, and 2.0e-5 whole.
  warmup_steps: 20
  max_tokens: 2000  # Ids in a batch, padding and the recordings' places included.
  max_length: 4096  # Ids in one conversation.
  pack: false  # true joins a batch's conversations into one row without padding.
  speed_change: 0  # With 0.1, a clip is 10% slower, 10% faster or as it is. It needs store_embeddings=false.
  noise: null  # A manifest of cuts to mix into half of the clips. It needs the same.

generate:
  model: exp/speech_chat/model
  output: answers.jsonl
  max_new_tokens: 256
