"""Prints docs/settings.md from the schema: `make docs`."""

import json
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from rewardline.config.rewards import RewardSpec
from rewardline.config.schema import Params

INTRODUCTION = """# Settings

Every key of `params.yaml`, with the value that it has when it is left out. An unknown key, a wrong type or a setting
that could have no effect stops the run in `configure`. `rewardline run --set KEY=VALUE` writes a value into the file.

`tracking`, `audit`, `scoring.workers` and all of `runtime` but `precision` and `fast` are operational: changing them
reruns nothing.

| Key | Default | Meaning |
|---|---|---|
"""


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from rows(type(field.default), f"{prefix}{name}.")
            continue
        default = "" if field.is_required() or field.default is None else f"`{json.dumps(field.default)}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        yield f"| `{prefix}{name}` | {default} | {field.description}{listed} |\n"
        if name == "rewards":
            yield from rows(RewardSpec, "rewards.NAME.")


def page():
    return INTRODUCTION + "".join(rows(Params))


if __name__ == "__main__":
    print(page(), end="")
