# Every stage in seconds, offline: a tiny random model on small sums. Every setting is described in docs/settings.md.
seed: 0
task: gsm8k

model:
  name: models/tiny

data:
  source: data/source
  max_samples:
  validation_samples: 4

lora:
  enabled: true
  rank: 16
  alpha: 32

sft:
  enabled: true
  learning_rate: 1.0e-2
  epochs: 3.0
  batch_size: 16
  max_samples: 160

grpo:
  max_steps: 2
  learning_rate: 1.0e-3
  prompts_per_step: 2
  group_size: 4
  max_new_tokens: 32
  temperature: 1.0
  kl: 0.0
  loss: dapo
  validate_every: 4

rewards:
  accuracy: 1.0
  format: 0.1

evaluate:
  max_samples: 6
  max_new_tokens: 32
