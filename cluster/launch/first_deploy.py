"""The last step of `ray up`: wait for the workers, and serve the fleet."""

import hashlib
import secrets
from dataclasses import astuple
from pathlib import Path
from typing import Any

from cluster.common import keys
from cluster.common.checked_fleet import checked_fleet
from cluster.common.console import err, out
from cluster.common.private import write_private
from cluster.deploy import listening, rollout, running
from cluster.deploy.connection import Raylet
from cluster.deploy.nodes import live_nodes
from cluster.deploy.update import Outcome, Update
from cluster.launch import autoscaler, head, records, sent_files
from cluster.launch.ray_file import FILES, HOME, mounted_folders
from configs.errors import UserError
from configs.load.loading import load_fleet
from configs.schema.keys import Key, digest, load_keys, metrics_key
from serve.protocol.endpoint import GATEWAY_APPLICATION

SETUP_LIMIT_S = 3600
REPLICA_TIMEOUT_S = 3600


def launch(
    raylet: Raylet, source: str, options: listening.Options, keys_file: Path | None, patience_s: float
) -> None:
    """A missing worker is only a warning, since after a failure `ray exec` and `ray down` skip the head."""
    file = head.config()
    missing = autoscaler.wait_for_workers(file["cluster_name"], patience_s, SETUP_LIMIT_S)
    absences = [f"{address} has not joined: {cause}" for address, cause in missing.items()]
    _require_mounts(file)
    try:
        _serve(raylet, source, options, keys_file)
    except UserError as error:
        stop = "`ray down`" if file.get("docker") else f"`{HOME}/bin/specfleet cluster stop` on the head"
        advice = f"run `ray up` again once that is put right, or end the cluster with {stop}"
        raise UserError(*absences, *error.problems, advice) from None
    for absence in absences:
        err.print(f"warning: {absence}", style="bold red")


def _require_mounts(file: dict[str, Any]) -> None:
    if absent := [folder for folder in mounted_folders(file) if not Path(folder).exists()]:
        raise UserError(
            f"the container was started without {absent[0]}, and Docker cannot add a folder to it; "
            "run `ray down`, and then `ray up`"
        )


def _serve(raylet: Raylet, source: str, options: listening.Options, keys_file: Path | None) -> None:
    """What has not changed since the last `ray up` is left alone: `deploy` may have changed it since."""
    key_file = _api_key_file(generate=not (keys_file or options.allow_anonymous))
    given = _keys_in(key_file, keys_file)
    fleet_digest = _digest(load_fleet(source).fleet.model_dump_json(), *astuple(options))
    keys_digest = _digest(*given)
    fleet_mark, keys_mark = records.launched("fleet"), records.launched("keys")
    last_digest = keys_mark.read()
    if (given or last_digest) and last_digest != keys_digest:  # Dropping the last key revokes it too.
        keys.publish(given)
        keys_mark.write(keys_digest)
    deployed = running.deployed()
    if fleet_mark.read() != fleet_digest or not deployed:
        url = Update(raylet, checked_fleet(source).models, options, REPLICA_TIMEOUT_S).run([], _announce).url
        fleet_mark.write(fleet_digest)
    else:
        listener = listening.of_gateway(deployed[GATEWAY_APPLICATION].run_target())
        least = {name: min(each.wanted, 1) for name, each in deployed.items()}
        least[GATEWAY_APPLICATION] = listener.gateways * len(
            [node for node in live_nodes() if not node.is_draining]
        )
        rollout.submit([each.run_target() for each in deployed.values() if each.has_failed])
        rollout.wait("Waiting for the fleet", least, REPLICA_TIMEOUT_S)
        url = listening.url(listener, raylet.address)
    out.print(f"Serving at {url}/v1, and at that port of every host.", style="bold green")
    if key_file:
        out.print(f"Its API key is in {key_file} on the head.")


def _announce(outcome: Outcome) -> bool:
    outcome.show()
    return True


def _api_key_file(generate: bool) -> Path | None:
    sent, own = Path(FILES, sent_files.API_KEY).expanduser(), Path(head.GENERATED_KEY).expanduser()
    if sent.exists() or not generate:
        own.unlink(missing_ok=True)  # Or a key that was replaced would come back one day.
        return sent if sent.exists() else None
    if not own.exists():
        write_private(own, f"sk-{secrets.token_urlsafe(32)}\n".encode())
    return own


def _keys_in(key_file: Path | None, keys_file: Path | None) -> list[Key]:
    """A key that the head's own shell exports is left out, since no `cluster write` could revoke it."""
    secret = key_file.read_bytes().strip() if key_file else b""
    single = [Key("default", digest(secret), learn=True)] if secret else []
    given = [*single, *(load_keys(keys_file) if keys_file else ())]
    for_metrics = Path(FILES, sent_files.METRICS_KEY).expanduser()
    return [*given, metrics_key(for_metrics.read_text())] if given and for_metrics.exists() else given


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
