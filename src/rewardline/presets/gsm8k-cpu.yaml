# GSM8K on a CPU. Every setting is described in docs/settings.md.
seed: 0
task: gsm8k

model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct

prompt:
  spell_out_arithmetic: true

data:
  source: openai/gsm8k
  max_samples: null
  validation_samples: 256

lora:
  enabled: true
  rank: 16
  alpha: 32

sft:
  enabled: true
  learning_rate: 5.0e-4
  epochs: 1
  batch_size: 8
  max_samples: 5000

grpo:
  max_steps: 10
  learning_rate: 2.0e-5  # at 5e-5, with a format reward, the model learns to skip steps
  prompts_per_step: 16
  group_size: 8
  max_new_tokens: 256
  temperature: 0.8
  kl: 0.0
  loss: dapo
  validate_every: 10

rewards:
  accuracy: 1.0  # SFT has taught the format

evaluate:
  max_samples: null
  max_new_tokens: 512  # 320 cuts off a third of the base model's answers
