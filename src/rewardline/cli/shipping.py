"""Commands that put an adapter to use."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rewardline import layout
from rewardline.errors import RewardlineError

WHICH = "`champion`, a registered version, `sft`, `grpo`, or an adapter's folder."


def promote(
    adapter: Annotated[
        str | None, Argument(help="A version, or a folder. The default is this run's better adapter.")
    ] = None,
    rollback: Annotated[bool, Option("--rollback", help="Give the alias back to the champion before.")] = False,
) -> None:
    """Make an adapter the champion, if held-out problems show it to be better. A refusal is not an error."""
    from rewardline.config.loading import load_params
    from rewardline.pipeline import lock, promotion, status

    registry = promotion.registry_of(load_params())
    if rollback and adapter:
        raise RewardlineError("--rollback takes no adapter: it returns to the champion before.")
    if rollback:
        lost, former = registry.roll_back()
        print(
            f"Rolled back version {lost}. "
            + (f"The champion is version {former}." if former else "There is no champion now.")
        )
        return
    with lock.running():
        stale = status.out_of_date()
        print(promotion.promote(registry, adapter, stale) if adapter else promotion.promote_run(registry, stale))


def export(
    output: Annotated[Path, Argument(metavar="DIR")],
    adapter: Annotated[str, Option(help=WHICH)] = "champion",
) -> None:
    """Write a merged model that plain transformers loads."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise RewardlineError(f"{output} is not empty. Choose another folder.")
    weights = _weights(adapter)
    from rewardline.serving.export import export

    export(weights, output)
    print(f"Exported {adapter} to {output}.")


def serve(
    adapter: Annotated[str, Argument(help=WHICH)] = "champion",
    host: Annotated[str, Option(help="Any address but loopback needs REWARDLINE_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    max_prompt_tokens: Annotated[int, Option(min=16, help="Longer prompts are refused.")] = 2048,
    max_new_tokens: Annotated[int, Option(min=1, help="The default and the most for a request.")] = 1024,
    raw: Annotated[bool, Option("--raw", help="Do not add the task's instruction to a question.")] = False,
) -> None:
    """Serve an adapter through the OpenAI chat completions API."""
    import os

    from rewardline.network import is_loopback, listen

    key = os.environ.get("REWARDLINE_API_KEY")
    if not key and not is_loopback(host):
        raise RewardlineError(f"Serving on {host} needs an API key. Set REWARDLINE_API_KEY.")
    weights = _weights(adapter)
    from rewardline.card import Card
    from rewardline.config.loading import load_params
    from rewardline.config.schema import Runtime
    from rewardline.serving import server
    from rewardline.serving.engine import Engine
    from rewardline.tasks.carried import task_of

    runtime = load_params().runtime if layout.PARAMS.exists() else Runtime()
    with listen(host, port, "The server") as listener, task_of(weights, Card.load(weights)) as task:
        server.serve(Engine(weights, task, runtime, max_prompt_tokens, max_new_tokens, raw), adapter, listener, key)


def _weights(name: str) -> Path:
    from rewardline.config.loading import load_params
    from rewardline.pipeline import promotion

    is_registered = name == "champion" or name.isdigit()
    return promotion.find_weights(name, promotion.registry_of(load_params()) if is_registered else None)
