"""Examples in, episodes out."""

from collections.abc import Callable, Sequence
from contextlib import closing

from rewardline.engine import ranks
from rewardline.errors import RewardlineError
from rewardline.policy.model import Policy
from rewardline.rollout import fast_path
from rewardline.rollout.conversations import Conversations
from rewardline.rollout.dialogue import Dialogue
from rewardline.rollout.toolbox import Toolbox
from rewardline.sampling.base import Continuation, Demand, Sampler
from rewardline.tasks.base import Task
from rewardline.types import Episode, Example


class Roller:
    def __init__(self, policy: Policy, task: Task, toolbox: Toolbox, memory: int) -> None:
        self.policy, self.task, self.toolbox, self.memory = policy, task, toolbox, memory
        self.sampler: Sampler | None = None

    @classmethod
    def alone(cls, policy: Policy, task: Task, toolbox: Toolbox) -> "Roller":
        """With no training beside it, the cache may take most of what a merged copy of the weights leaves free."""
        copy = policy.model.num_parameters() * policy.hardware.dtype.itemsize
        return cls(policy, task, toolbox, int(0.7 * (policy.hardware.free_bytes() - copy)))

    def prompts(self, examples: Sequence[Example]) -> list[str]:
        return [self.policy.chat.render(self.task.messages(example)) for example in examples]

    def prepare(self, demand: Demand, setting: str) -> None:
        """Make room for these requests, or say that `setting` must be lowered."""
        if demand.prompt_tokens + demand.new_tokens > self.policy.chat.context:
            raise RewardlineError(
                f"The longest prompt has {demand.prompt_tokens} tokens and {demand.new_tokens} more may follow, but "
                f"the model reads only {self.policy.chat.context}. Lower {setting}, or shorten the prompts."
            )
        if self.sampler is None:
            self.sampler = fast_path.make_sampler(self.policy, demand, self.memory, setting)
        else:
            fast_path.prepare(self.sampler, demand, setting)
            self.sampler.refresh()

    def run(
        self,
        examples: Sequence[Example],
        demand: Demand,
        temperature: float = 0.0,
        seed: tuple[int, ...] = (0,),
        prompts: Sequence[str] | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> list[list[Episode]]:
        """A group of episodes for each example, after `prepare`. Processes share the work, and each gets it all."""
        assert self.sampler
        chat, mine = self.policy.chat, ranks.share(range(len(examples)))
        texts = [prompts[at] for at in mine] if prompts else self.prompts([examples[at] for at in mine])
        groups = [
            {
                Continuation(tokens, demand.new_tokens, temperature, (*seed, at, member)): Dialogue(
                    examples[at], text, self.task, chat, self.toolbox
                )
                for member in range(demand.group_size)
            }
            for at, text, tokens in zip(mine, texts, chat.encode(texts), strict=True)
        ]
        with closing(Conversations(self.sampler)) as conversations:
            for group in groups:
                conversations.add(group)
            while conversations.dialogues:
                if conversations.step()[1] and on_progress:
                    on_progress(1 - len(conversations.dialogues) / (len(groups) * demand.group_size))
        return ranks.gather([[_episode(row, dialogue) for row, dialogue in group.items()] for group in groups])

    def demand(self, prompts: list[str], groups: int, group_size: int, new_tokens: int) -> Demand:
        """For this many groups at a time, drawn from these prompts."""
        longest = max(map(len, self.policy.chat.encode(prompts)))
        return Demand(-(-groups // ranks.count()) * group_size, group_size, longest, new_tokens)


def _episode(row: Continuation, dialogue: Dialogue) -> Episode:
    grade = dialogue.grade()
    return Episode(
        example=dialogue.example,
        prompt=dialogue.prompt,
        turns=dialogue.turns,
        grade=grade,
        first_grade=dialogue.first_grade or grade,
        stop_reason=dialogue.stop_reason,
        prompt_ids=row.prompt,
        token_ids=row.tokens,
        sampled=row.sampled,
        logprobs=row.logprobs,
        entropy=row.entropy_sum / sum(row.sampled),
    )
