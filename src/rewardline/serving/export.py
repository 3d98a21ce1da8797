"""A merged model that needs only transformers."""

import json
import shutil
from pathlib import Path

from peft import PeftModel
from transformers import GenerationConfig

from rewardline.card import Card
from rewardline.config.schema import Runtime
from rewardline.policy.chat import Chat
from rewardline.policy.model import load_policy
from rewardline.records import exposure
from rewardline.rollout.toolbox import Toolbox
from rewardline.storage import write_record
from rewardline.tasks import carried

MODEL_CARD = """---
library_name: transformers
base_model: {base}
tags: [rewardline, {stage}]
---

# {name}

`{base_name}` after {stage} on the task `{task}`, made with Rewardline. {steering}

The weights are float32: rounding them to bf16 would erase much of a small update.
The model was trained on the prompt in `prompt.json`, and answers best when asked that way.

```python
import json
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained("."), AutoTokenizer.from_pretrained(".")
prompt = json.load(open("prompt.json"))["text"].replace("{{question}}", "Your question")
inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=512)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
```

`rewardline.json` records the base model's revision, the tools and the reward versions.
"""


def export(weights: Path, output: Path) -> None:
    card = Card.load_usable(weights)
    with carried.task_of(weights, card) as task:
        tools = Toolbox(card.turns, task, carried.Carried.load(weights).code, truthful=False).schemas
        messages = task.messages(carried.placeholder())
    chat = Chat(card.model, tools, card.bare_template)
    policy = load_policy(card.model, chat, Runtime(device="cpu", precision="fp32", fast=False), weights)
    if isinstance(policy.model, PeftModel):
        policy.model = policy.model.merge_and_unload(safe_merge=True)
    stop_ids = sorted(chat.stop_ids)
    policy.model.generation_config = GenerationConfig(do_sample=False, eos_token_id=stop_ids, pad_token_id=stop_ids[0])
    policy.save(output, card)
    for name in (carried.FILE, exposure.FILE):
        if (weights / name).exists():
            shutil.copyfile(weights / name, output / name)
    write_record(output / "prompt.json", {"text": chat.render(messages), "messages": messages, "tools": chat.tools})
    versions = len(card.origin.get("reward_versions", []))
    text = MODEL_CARD.format(
        name=output.name,
        base=json.dumps(card.model.name),
        base_name=card.model.name,
        stage=card.origin.get("stage", "training"),
        task=card.task,
        steering=f"Its run was steered through {versions} versions of the rewards." if versions > 1 else "",
    )
    (output / "README.md").write_text(text, encoding="utf-8")
