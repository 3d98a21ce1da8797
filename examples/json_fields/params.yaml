# The examples have no worked solutions, so there is no SFT: GRPO starts from the base model.
seed: 0
task: task.py:Orders

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  validation_samples: 48

grpo:
  max_steps: 24
  learning_rate: 3.0e-4
  prompts_per_step: 6
  group_size: 8
  max_new_tokens: 64
  validate_every: 12

rewards:
  accuracy: 1.0
  rewards.py:fields: 1.0

evaluate:
  max_new_tokens: 128
