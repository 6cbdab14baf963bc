"""The options of `specfleet serve`. `docs/commands.md` explains them."""

from typing import Annotated

import typer

from cluster.commands.arguments import AllowOrigin, KeysFile, Source, TlsCert, TlsKey
from cluster.common.client import DEFAULT_PORT
from configs.load.loading import DEFAULT_RECIPE


def serve(
    source: Source = DEFAULT_RECIPE,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    gateways: Annotated[int | None, typer.Option(min=1, max=64, help="By default, one for each GPU.")] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Listen beyond loopback without a key.")
    ] = False,
    keys: KeysFile = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    allow_origin: AllowOrigin = None,
) -> None:
    """Serve a fleet on this host, in the foreground."""
    from cluster.local import foreground

    foreground.serve(
        source, host, port, gateways, allow_anonymous, keys, tls_cert, tls_key, allow_origin or ()
    )
