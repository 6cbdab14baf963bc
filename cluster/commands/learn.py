"""`specfleet learn`: run a round of learning now, show the history, or roll back."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from cluster.commands.arguments import Json, Port, Url, fleet_client
from cluster.common import learning
from cluster.common.console import err, out, print_columns, print_json
from configs.errors import UserError
from serve.protocol.reports import LearningRound, LearningState


def learn(
    model: Annotated[str | None, typer.Argument(help="Needed if several models learn.")] = None,
    history: Annotated[bool, typer.Option("--history", help="Only show the rounds so far.")] = False,
    roll_back: Annotated[bool, typer.Option("--roll-back", help="Go back to the drafter before.")] = False,
    url: Url = None,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Tune the drafter on the traffic that has been kept, and use the result if it is better."""
    if history and roll_back:
        raise UserError("give --history or --roll-back, not both")
    client = fleet_client(url, port)
    name, (state, *_) = learning.states_of(client.report(), model)
    if roll_back:
        state = learning.roll_back(client, name)
    elif not history:
        try:
            state = learning.run_round(client, name)
        except KeyboardInterrupt:
            err.print("The round goes on in the fleet. `specfleet learn --history` shows it.")
            raise typer.Exit(130) from None
    if as_json:
        print_json(state)
    else:
        _show(name, state)
    if not (history or roll_back) and state.rounds[-1].outcome == "failed":
        raise typer.Exit(1)


def _show(name: str, state: LearningState) -> None:
    if state.rounds:
        headings = ("round", "began (UTC)", "samples", "acceptance, held out", "live", "outcome")
        print_columns([headings, *map(_cells, state.rounds)])
    drafter = f"round {state.round}'s drafter" if state.round else "its fleet file's own drafter"
    out.print(f"{name} drafts with {drafter}. {state.samples:,} requests are kept.")


def _cells(each: LearningRound) -> tuple[str, ...]:
    changes = ("{:.1%} to {:.1%}".format(*shares) if shares else "-" for shares in (each.held_out, each.live))
    began = datetime.fromtimestamp(each.began_s, UTC).strftime("%Y-%m-%d %H:%M")
    return (
        str(each.number),
        began,
        f"{each.samples:,}",
        *changes,
        ": ".join(filter(None, (each.outcome, each.note))),
    )
