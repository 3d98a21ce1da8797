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
    train: 1000
    test: 500
    numbers: [3]
    largest: 10
    operators: "+-*"
    tries: 0

lora:
  enabled: true
  rank: 16
  alpha: 32

sft:
  enabled: true
  learning_rate: 7.0e-4
  epochs: 1
  batch_size: 8
  max_samples: null

grpo:
  max_steps: 40
  learning_rate: 1.0e-4
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 64
  temperature: 1.0
  kl: 0.0
  loss: dapo
  validate_every: 10

rewards:
  equation: 1.0
  format: 0.1

evaluate:
  max_samples: null
  max_new_tokens: 128
