"""Every stage of the GPU presets for a few steps, on Qwen3-0.6B's architecture and chat template with random weights.

It shows that the settings work together, on whatever device there is, and says nothing about accuracy.
"""

import json
import shutil
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path

import workloads

SMALL = {
    "data.max_samples": 8, "data.validation_samples": 2, "sft.batch_size": 2, "sft.max_samples": 4,
    "grpo.max_steps": 2, "grpo.prompts_per_step": 2, "grpo.max_new_tokens": 8,
    "grpo.guards.no_signal_steps": "null",  # random weights earn nothing
    "evaluate.max_samples": 2, "evaluate.max_new_tokens": 8,
}  # fmt: skip

if __name__ == "__main__":
    args, results = workloads.parser(__doc__).parse_args(), {}
    args.model = "qwen3-0.6b"
    with tempfile.TemporaryDirectory() as scratch:
        model = shutil.copytree(workloads.model_folder(args), Path(scratch, "model"))
        shutil.copy(files("trl") / "chat_templates/qwen3.jinja", model / "chat_template.jinja")
        for preset, own in {"gsm8k": {"data.source": args.data or "openai/gsm8k"}, "countdown": {}}.items():
            settings = SMALL | own | {"model.name": model, "runtime.compile": args.workload == "gpu"}
            subprocess.run(["rewardline", "init", space := Path(scratch, preset), "--preset", preset], check=True)
            options = [f"--set={key}={value}" for key, value in settings.items()]
            subprocess.run(["rewardline", "run", *options], cwd=space, check=True)
            print(json.loads((space / "data/sft/train.jsonl").read_text().splitlines()[0])["text"])
            steps = [json.loads(line) for line in (space / "records/grpo/metrics.jsonl").read_text().splitlines()]
            results |= {f"{preset}_steps": len(steps), f"{preset}_logprob_gap": steps[-1]["logprob_gap"]}
    workloads.report(results)
