# Every stage in seconds, offline: a tiny random model on small sums. Every setting is described in docs/settings.md.
seed: 0
task: gsm8k

model:
  name: models/tiny

data:
  source: data/source
  max_samples: null
  validation_samples: 48

lora:
  enabled: true
  rank: 16
  alpha: 32

sft:
  enabled: true
  learning_rate: 1.0e-2
  epochs: 3
  batch_size: 8
  max_samples: 256

grpo:
  max_steps: 12
  learning_rate: 1.0e-3
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 32
  temperature: 1.0
  kl: 0.0
  loss: dapo
  validate_every: 4

rewards:
  accuracy: 1.0
  format: 0.1

evaluate:
  max_samples: 64
  max_new_tokens: 32
