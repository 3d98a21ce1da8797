# Countdown with three or four numbers up to 99, on one GPU. Every setting is described in docs/settings.md.
seed: 0
task: countdown

model:
  name: Qwen/Qwen3-0.6B
  thinking: true  # the task's format is <think> then <answer>; otherwise the template would close the thought

data:
  source: null
  max_samples: null
  validation_samples: 512
  countdown:
    train: 20000
    test: 1000
    numbers: [3, 4]
    largest: 99
    tries: 4  # a model seldom searches longer than its traces did

lora:
  enabled: true
  rank: 32
  alpha: 32

sft:
  enabled: true
  learning_rate: 2.0e-4
  epochs: 1
  batch_size: 32
  max_samples: 2000  # SFT must teach it to check a try; otherwise GRPO teaches it to guess

grpo:
  max_steps: 400
  learning_rate: 3.0e-5
  prompts_per_step: 32
  group_size: 8
  max_new_tokens: 768  # about twenty tries
  temperature: 1.0
  kl: 0.0
  loss: dapo
  validate_every: 40

rewards:
  equation: 1.0
  format: 0.1

evaluate:
  max_samples: null
  max_new_tokens: 2048
  samples: 4
