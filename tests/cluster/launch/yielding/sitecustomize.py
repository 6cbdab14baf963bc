"""Ray gives its agent 15 s to start, while it starts these beside it. On a busy core they must wait."""

import os
import sys

if any(word.endswith(("ray.util.client.server", "dashboard.py")) for word in sys.orig_argv):
    os.nice(19)
