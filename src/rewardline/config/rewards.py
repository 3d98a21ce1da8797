"""The `rewards` section of `params.yaml`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from rewardline.errors import suggest

REFERENCE = re.compile(r"[^:]+:[A-Za-z_]\w*")
NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
MOST_PENALTY = 0.5
MOST_STEPS = 5
# Each built-in reward, with its own settings.
BUILT_IN: dict[str, tuple[str, ...]] = {
    "accuracy": (),
    "format": (),
    "equation": ("partial",),
    "closeness": (),
    "length_penalty": ("target", "alpha", "unit"),
    "step": ("beta",),
    "tool_steps": (),
}
Weight = Annotated[float, Field(ge=0)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def changed(self, *names: str) -> list[str]:
        """Those of these settings that differ from their default."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class RewardSpec(Section):
    function: str
    """A built-in reward or `file.py:name`. It defaults to the entry's key."""
    weight: Weight = 1.0
    """At 0 the reward is only logged."""
    schedule: dict[Annotated[int, Field(ge=0, strict=False)], Weight] = {}
    """Weights by step, joined by straight lines, in place of `weight`."""
    partial: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """`equation`: credit for a valid equation that misses the target."""
    target: Annotated[int, Field(ge=0)] = 200
    """`length_penalty`: the length that is free."""
    alpha: Weight = 0.001
    """`length_penalty`: the cost of each further unit."""
    unit: Literal["characters", "tokens"] = "characters"
    """`length_penalty`: what length is counted in."""
    beta: Weight = 0.1
    """`step`: the bonus per step."""

    @property
    def is_built_in(self) -> bool:
        return self.function in BUILT_IN

    def weight_at(self, step: int) -> float:
        if not self.schedule:
            return self.weight
        before = max((at for at in self.schedule if at <= step), default=min(self.schedule))
        after = min((at for at in self.schedule if at >= step), default=before)
        along = (step - before) / (after - before) if after > before else 0
        return self.schedule[before] + along * (self.schedule[after] - self.schedule[before])

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if not self.is_built_in and not REFERENCE.fullmatch(self.function):
            hint = suggest(self.function, BUILT_IN)
            raise ValueError(f"{self.function!r} is neither a built-in reward nor `file.py:function`. {hint}")
        for name in self.changed("partial", "target", "alpha", "unit", "beta"):
            if name not in BUILT_IN.get(self.function, ()):
                raise ValueError(f"{name} has no effect on {self.function}")
        if self.schedule and self.changed("weight"):
            raise ValueError("give a weight or a schedule, not both")
        return self


def parse_rewards(value: Any) -> Any:
    """Spell out the short forms: a list of names, a bare weight, and a function as the key."""
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        value = dict.fromkeys(value, 1.0)
    if not isinstance(value, dict):
        return value
    specs = {}
    for key, spec in value.items():
        name = str(key).rpartition(":")[2]
        if not NAME.fullmatch(name) or name in specs:
            raise ValueError(f"each reward needs a name of its own, of letters, digits, - and _; {key!r} is not one")
        if isinstance(spec, str) and REFERENCE.fullmatch(spec):
            spec = {"function": spec}
        if not isinstance(spec, RewardSpec):
            spec = {"function": key, **(spec if isinstance(spec, dict) else {"weight": spec})}
        specs[name] = spec
    return specs


RewardSpecs = Annotated[dict[str, RewardSpec], BeforeValidator(parse_rewards)]


class RewardsOnly(Section):
    rewards: RewardSpecs


def check_ranking(rewards: dict[str, RewardSpec]) -> None:
    """Refuse weights under which a wrong answer can beat a right one. Users' functions are left to the audit."""
    specs = rewards.values()
    if not any(any(spec.schedule.values()) if spec.schedule else spec.weight for spec in specs):
        raise ValueError("rewards needs at least one reward with a weight above 0")
    if not all(spec.is_built_in for spec in specs):
        return
    for step in {0}.union(*(spec.schedule for spec in specs)):
        worst_right = best_wrong = 0.0
        for spec in specs:
            right, wrong = {
                "accuracy": (1, 0),
                "equation": (1, spec.partial),
                "closeness": (1, 0.8),
                "format": (0, 1),
                "length_penalty": (-MOST_PENALTY, 0),
            }.get(spec.function, (0, 0))
            worst_right += right * spec.weight_at(step)
            best_wrong += wrong * spec.weight_at(step)
        if best_wrong > worst_right or worst_right <= 0:
            raise ValueError(
                f"under these rewards a wrong answer can earn {best_wrong:g} and a right one only {worst_right:g}; "
                "raise the weight of accuracy or equation, or lower the others"
            )
