"""The options of `specfleet verify`. `docs/commands.md` explains them."""

from typing import Annotated

import msgspec
import typer

from cluster.commands.arguments import Json, ModelName, Source
from cluster.common.console import out, print_json


def verify(
    source: Source,
    model: ModelName = None,
    workload: Annotated[
        list[str] | None, typer.Option(help="As for `bench`. By default chat and code.")
    ] = None,
    concurrency: Annotated[str, typer.Option(help="Streams at once, for speed.")] = "1,7,16,37",
    max_tokens: Annotated[int, typer.Option(min=16, help="For each answer.")] = 256,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Of each speed run.")] = 3,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The widest logprob gap that is a near-tie: 0.5, or 0.001 in float32."),
    ] = None,
    min_speed: Annotated[float, typer.Option(min=0, help="The lowest ratio to plain vLLM to pass.")] = 0.9,
    report: Annotated[
        typer.FileBinaryWrite | None,
        typer.Option(lazy=False, help="Also write the results to this file, as JSON."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check parity, K changes and speed against plain vLLM, on this host. Exits 1 if one fails."""
    from cluster.bench.driver.subject import BenchSubject
    from cluster.bench.scenario import scenarios_for
    from cluster.verify.evidence import gather
    from cluster.verify.report import full_report
    from cluster.verify.verdict import judge, tolerance_for

    scenarios = scenarios_for(
        workload or ["chat", "code"], concurrency, None, None, {"max_tokens": max_tokens}
    )
    subject = BenchSubject(source, model, None).local_model()
    tolerance = tolerance_for(subject) if tolerance is None else tolerance
    evidence = gather(subject, scenarios, repeats)
    checks = judge(evidence, tolerance, min_speed)
    ok = all(check.ok for check in checks)
    if report:
        report.write(msgspec.json.format(msgspec.json.encode(full_report(subject, checks, evidence))))
    if as_json:
        print_json(full_report(subject, checks, evidence))
    else:
        for check in checks:
            out.print(f"{'pass' if check.ok else 'FAIL'}  {check.name}: {check.detail}")
        out.print("The servers ran one after the other, so the speed ratios are not interleaved.")
        verdict = f"{subject.name} ({evidence.runner}) {'passed' if ok else 'FAILED'}"
        out.print(verdict, style="bold green" if ok else "bold red")
    raise typer.Exit(0 if ok else 1)
