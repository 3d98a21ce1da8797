# Each stage depends on the file that `configure` resolves for it, and reads no other settings.
# Stages that you add here run under `dvc repro` and `rewardline run` alike.
stages:
  configure:
    cmd: rewardline stage configure
    always_changed: true
    params:
      - params.yaml:
    outs:
      - settings:
          persist: true

  download:
    cmd: rewardline stage download
    deps: [settings/download.json]
    outs: [data/raw]

  format:
    cmd: rewardline stage format
    deps: [settings/format.json, data/raw]
    outs: [data/splits, data/sft, data/rl]

  sft:
    cmd: rewardline stage sft
    deps: [settings/sft.json, data/sft/train.jsonl, data/splits/train.jsonl]
    outs: [adapters/sft, records/sft]

  grpo:
    cmd: rewardline stage grpo
    deps: [settings/grpo.json, data/splits/train.jsonl, data/splits/validation.jsonl, adapters/sft]
    outs: [adapters/grpo, records/grpo]

  # This stage, and the arms `few_shot`, `grpo_base` and `champion`, do nothing unless params.yaml asks for them.
  grpo_base:
    cmd: rewardline stage grpo_base
    deps: [settings/grpo_base.json, data/splits/train.jsonl, data/splits/validation.jsonl]
    outs: [adapters/grpo_base, records/grpo_base]

  evaluate:
    foreach:
      direct: data/splits/test.jsonl
      cot: data/splits/test.jsonl
      few_shot: data/splits/train.jsonl
      sft: adapters/sft
      grpo_base: adapters/grpo_base
      grpo: adapters/grpo
      champion: data/splits/test.jsonl
    do:
      cmd: rewardline stage evaluate@${key}
      deps:
        - settings/evaluate-${key}.json
        - data/splits/validation.jsonl
        - data/splits/test.jsonl
        - ${item}
      outs:
        - evaluations/${key}

  report:
    cmd: rewardline stage report
    deps: [settings/report.json, evaluations, records, adapters/grpo/rewardline.json]
    outs: [reports/report.html, reports/verdict.json, reports/curves]
    metrics:
      - reports/metrics.json:
          cache: false

  # Completes the MLflow run from what the stages left, whether they ran or were cached.
  track:
    cmd: rewardline stage track
    always_changed: true
    deps: [reports/verdict.json]

plots:
  - reward:
      x: step
      y:
        reports/curves/grpo.json: [reward, accuracy]
  - validation:
      x: step
      y:
        reports/curves/validation.json: accuracy
  - sft loss:
      x: step
      y:
        reports/curves/sft.json: loss
