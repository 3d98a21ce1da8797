"""The `grpo_base` stage: the same GRPO once more, from the base model, to show what SFT was worth."""

from rewardline.stages.context import Context


def is_off(context: Context) -> bool:
    return bool(context.record.get("off"))


def skip(context: Context) -> None:
    context.leave_untrained()


def run(context: Context) -> None:
    from rewardline.stages import grpo

    grpo.run(context)
