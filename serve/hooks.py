"""What Serve's controller calls as it starts.

Operators store the config that `deploy --print-config` prints, and it names this function. So it
must not move.
"""

from serve.ray.controller import patch_controller


def install() -> None:
    patch_controller()
