# Countdown with three small numbers, on a CPU: the demo. Every setting is described in docs/settings.md.
seed: 0
task: countdown

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: null
  max_samples: null
  validation_samples: 128
  countdown:
    train: 640
    test: 500
    numbers: [3]
    largest: 12
    operators: "+-"
    largest_first: true
    tries: 0

lora:
  enabled: true
  rank: 16
  alpha: 32

sft:
  enabled: true
  learning_rate: 7.0e-4
  epochs: 1
  batch_size: 4
  max_samples: 128  # enough for the format; GRPO then learns which signs to choose

grpo:
  max_steps: 70
  learning_rate: 1.0e-4
  prompts_per_step: 24
  group_size: 4
  max_new_tokens: 56
  temperature: 1.6  # keeps both signs in play while the model cannot yet tell them apart
  kl: 0.0
  loss: dapo
  validate_every: 10

rewards:
  equation: 1.0

evaluate:
  max_samples: null
  max_new_tokens: 128
