"""HelloAgents' reward types and options, as our reward settings."""

from typing import Any, Literal

from rewardline.errors import RewardlineError

DESCRIPTIONS = {
    "accuracy": "1 if the answer is right, else 0.",
    "length_penalty": "Accuracy, less penalty_weight per character of a right answer past max_length (at most 0.5).",
    "step": "Accuracy, plus step_bonus for each distinct step of a right answer (at most 5).",
    "combined": "Accuracy, the length penalty and the step bonus together.",
}
RewardType = Literal["accuracy", "length_penalty", "step", "combined"]
OPTIONS = {
    "max_length": ("length_penalty", "target"),
    "penalty_weight": ("length_penalty", "alpha"),
    "step_bonus": ("step", "beta"),
}


def reward_settings(kind: str | None, config: dict[str, Any]) -> dict[str, Any]:
    """From a reward type and its options, or from `components`."""
    if "components" in config:
        if kind not in (None, "combined") or len(config) > 1:
            raise RewardlineError("reward_config with components goes with reward_type combined and no other key.")
        components = [dict(component) for component in config["components"]]
    else:
        names = {"combined": ["length_penalty", "step"], "accuracy": [], None: []}.get(kind, [kind])
        components = [{"type": name} for name in ["accuracy", *names]]
        for key, value in config.items():
            owners = [one for one in components if one["type"] == OPTIONS.get(key, [""])[0]]
            if not owners:
                raise RewardlineError(f"{key} has no effect on the reward type {kind or 'accuracy'}.")
            owners[0][key] = value
    rewards: dict[str, Any] = {}
    for component in components:
        name = component.pop("type", None)
        if not isinstance(name, str) or name in rewards:
            raise RewardlineError("Each component needs a type, and no type may come twice.")
        aliases = {key: option for key, (_, option) in OPTIONS.items()} | {"target_length": "target"}
        rewards[name] = {aliases.get(key, key): value for key, value in component.items()}
    return rewards
