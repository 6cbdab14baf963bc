"""The options of `specfleet dashboards`. `docs/monitoring.md` explains them."""

import contextlib
import os
from pathlib import Path
from typing import Annotated
from urllib.parse import SplitResult

import typer

from cluster.commands.arguments import Json
from cluster.common import console
from cluster.common.client import DEFAULT_PORT
from cluster.common.http import key_headers
from cluster.common.urls import https_note, parse_url
from configs.errors import UserError

DEFAULT_INTERVAL_S = 15
DEFAULT_PROMETHEUS = "http://127.0.0.1:9090"


def dashboards(
    out: Annotated[Path | None, typer.Option(help="Write Prometheus's and Grafana's files here.")] = None,
    grafana: Annotated[
        str | None, typer.Option(help="Publish to this Grafana, with GRAFANA_TOKEN. Or set GRAFANA_URL.")
    ] = None,
    url: Annotated[
        list[str] | None, typer.Option(help="The fleet's endpoint. Repeat it with other nodes as spares.")
    ] = None,
    key_file: Annotated[
        str | None, typer.Option(metavar="PATH", help="A file that holds a key with the right `metrics`.")
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="What signed the fleet's certificate.")
    ] = None,
    tls_name: Annotated[str | None, typer.Option(help="The name in the fleet's certificate.")] = None,
    interval_s: Annotated[
        int | None, typer.Option(min=1, max=30, help=f"Between scrapes ({DEFAULT_INTERVAL_S}).")
    ] = None,
    alertmanager: Annotated[list[str] | None, typer.Option(help="Where Prometheus sends alerts.")] = None,
    prometheus: Annotated[
        str | None, typer.Option(help=f"Where Grafana finds Prometheus ({DEFAULT_PROMETHEUS}).")
    ] = None,
    folder: Annotated[str, typer.Option(help="Grafana's folder for new dashboards.")] = "specfleet",
    force: Annotated[bool, typer.Option("--force", help="Replace what a person has edited.")] = False,
    as_json: Json = False,
) -> None:
    """Publish dashboards to Grafana, or write the files for Prometheus and Grafana."""
    from cluster.monitoring.dashboards import dashboards
    from cluster.monitoring.grafana import Grafana, token_from_environment
    from cluster.monitoring.output import write_files
    from cluster.monitoring.prometheus import Scraping
    from cluster.monitoring.provisioning import provisioning_files
    from cluster.monitoring.publishing import publish

    if not out:
        if any((url, key_file, ca_file, tls_name, interval_s, alertmanager, prometheus)):
            raise UserError(
                "without --out DIR, the only options are --grafana URL, --folder, --force and --json"
            )
        if not (grafana := grafana or os.environ.get("GRAFANA_URL")):
            raise UserError("pass --out DIR to write files, or --grafana URL to publish")
    if not (folder := folder.strip()):
        raise UserError("--folder: the name is empty")
    server = Grafana(grafana, token_from_environment()) if grafana else None

    written = []
    if out:
        nodes = url or [os.environ.get("SPECFLEET_URL") or f"127.0.0.1:{DEFAULT_PORT}"]
        urls = [parse_url("--url", node) for node in nodes]
        key_file = key_file or _key_from_cluster_write(urls)
        scraping = Scraping(
            nodes=urls,
            interval_s=interval_s or DEFAULT_INTERVAL_S,
            key_file=Path(key_file) if key_file else None,
            ca_file=ca_file,
            tls_name=tls_name,
            alertmanagers=[parse_url("--alertmanager", each, "http") for each in alertmanager or ()],
        )
        source = parse_url("--prometheus", prometheus or DEFAULT_PROMETHEUS, "http").geturl()
        written = write_files(out, provisioning_files(out, scraping, source, folder), force)
        for note in filter(None, map(https_note, nodes)):
            console.err.print(f"warning: {note}")
        if key_headers() and not key_file:
            console.err.print("warning: Prometheus will send no key; if the fleet has keys, pass --key-file")
    published = publish(server, dashboards(), folder, force) if server else []

    if as_json:
        console.print_json({"files": written, "dashboards": published})
        return
    for change in (*written, *published):
        kept = f" (kept: {change.backup})" if change.backup else ""
        console.out.print(f"{change.action:<10}{change.where}{kept}")


def _key_from_cluster_write(urls: list[SplitResult]) -> str | None:
    from cluster.common.host import resolve_address
    from cluster.common.keys import metrics_key_file

    for url in urls:
        with contextlib.suppress(UserError):  # Only Prometheus has to know the name.
            if (path := metrics_key_file(resolve_address(url.hostname or ""))).exists():
                console.err.print(f"Prometheus will read its key from {path}.")
                return str(path)
    return None
