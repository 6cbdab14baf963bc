"""Ray and the pools do not encrypt, so hosts with public addresses need an explicit choice."""

import ipaddress
from collections.abc import Sequence

from cluster.common.host import resolve_address
from cluster.launch.host_list import Host


def exposure(hosts: Sequence[Host]) -> str | None:
    public = [host.address for host in hosts if _is_public(host.address)]
    if not public:
        return None
    which = f"{public[0]} is a public address" if len(public) == 1 else f"{public[0]} and others are public"
    return (
        f"{which}, so Ray's token, keys and prompts may cross the internet unencrypted; "
        "list the hosts' private addresses, or those of a VPN such as WireGuard"
    )


def _is_public(address: str) -> bool:
    """A file that was edited may give a name."""
    return ipaddress.ip_address(resolve_address(address, "the host")).is_global
