"""From the `task` setting to a task."""

from rewardline import sources
from rewardline.config.schema import Prompt
from rewardline.errors import RewardlineError
from rewardline.tasks.base import Task
from rewardline.tasks.countdown import Countdown
from rewardline.tasks.gsm8k import Gsm8k

BUILT_IN: dict[str, type[Task]] = {"gsm8k": Gsm8k, "countdown": Countdown}


def load_task(name: str, prompt: Prompt | None = None, code: sources.Snapshot | None = None) -> Task:
    kind = BUILT_IN.get(name) or sources.load(name, code)
    if not (isinstance(kind, type) and issubclass(kind, Task)) or kind.__abstractmethods__:
        raise RewardlineError(f"task: {name} must be a subclass of rewardline.Task that defines grade.")
    return kind(prompt)
