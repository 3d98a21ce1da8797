"""The `rewardline` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import typer

from rewardline import console
from rewardline.cli import inspecting, running, shipping


def _group(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


app = _group("Reinforcement fine-tuning as a reproducible pipeline. Most commands run inside a workspace.")
data, rewards = _group("Look at data."), _group("Check rewards.")
for command in (
    running.init, running.run, running.status, running.schedule, running.sweep, running.ui,
    inspecting.report, inspecting.compare, inspecting.grade,
    shipping.promote, shipping.export, shipping.serve,
    running.join, running.sync, running.stage,
):  # fmt: skip
    app.command()(command)
data.command()(inspecting.show)
rewards.command()(inspecting.audit)
rewards.command()(inspecting.rescore)
app.add_typer(data, name="data")
app.add_typer(rewards, name="rewards")


def main() -> None:
    with console.reporting():
        app(prog_name="rewardline")
