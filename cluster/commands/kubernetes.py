"""`specfleet cluster kubernetes`."""

from typing import Annotated

import typer

from cluster.commands.arguments import AllowOrigin, Json, Source
from cluster.common.console import err, print_json


def kubernetes(
    source: Source,
    image: Annotated[str, typer.Option(help="Built from cluster/launch/Dockerfile, where pods can pull it.")],
    name: Annotated[str, typer.Option(help="Of the RayService, and of its Secret.")] = "specfleet",
    namespace: str = "default",
    gateway_pods: Annotated[int, typer.Option(min=1, max=64)] = 2,
    gpu_resource: Annotated[str, typer.Option(help="As the device plugin names a GPU.")] = "amd.com/gpu",
    volume: Annotated[str | None, typer.Option(help="A ReadWriteMany claim that you have already.")] = None,
    volume_size: Annotated[str, typer.Option(help="Of a new claim for the weights.")] = "2Ti",
    storage_class: Annotated[str | None, typer.Option(help="Of a new claim.")] = None,
    redis: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Keeps the fleet serving if the head's pod is lost."),
    ] = None,
    allow_anonymous: Annotated[bool, typer.Option("--allow-anonymous", help="Serve without a key.")] = False,
    allow_origin: AllowOrigin = None,
    monitoring: Annotated[
        bool, typer.Option("--monitoring", help="Add a scrape job and alerts, for the Prometheus Operator.")
    ] = False,
    restart: Annotated[str, typer.Option(help="Change this text to have every pod replaced.")] = "",
    as_json: Json = False,
) -> None:
    """Print a RayService for KubeRay, to pass to `kubectl apply -f -`."""
    from cluster.common.checked_fleet import printable_fleet
    from cluster.common.listening import origins
    from cluster.deploy.portable_yaml import portable_yaml
    from cluster.kubernetes import manifests
    from cluster.kubernetes.settings import PORT, Settings

    settings = Settings(
        image=image,
        name=name,
        namespace=namespace,
        gateway_pods=gateway_pods,
        gpu_resource=gpu_resource,
        volume=volume,
        volume_size=volume_size,
        storage_class=storage_class,
        redis=redis,
        allow_anonymous=allow_anonymous,
        allowed_origins=origins(allow_origin or ()),
        monitoring=monitoring,
        restart=restart,
    )
    fleet = printable_fleet(source)
    objects = manifests.manifests(fleet, settings)
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        print(portable_yaml(*objects), end="")
    for warning in manifests.warnings(fleet):
        err.print(f"warning: {warning}", style="yellow")
    err.print(f"Before you apply this, create the Secret `{name}` in the namespace `{namespace}`, with:")
    for entry, about in manifests.secret_entries(fleet, settings).items():
        err.print(f"  {entry}: {about}")
    err.print(f"The endpoint will be http://{settings.service}.{namespace}.svc:{PORT}/v1.")
