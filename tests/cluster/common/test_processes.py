"""A stop signal stops a command cleanly, whatever Python is doing when it comes."""

import signal
import subprocess
import sys

import pytest

COMMAND = """
import os, signal, time
from cluster.common.processes import owning_descendants

def stop():
    signal.raise_signal({number})

class Finalised:
    def __del__(self):
        {finaliser}

try:
    with owning_descendants():
        {statement}
        time.sleep({seconds})
except KeyboardInterrupt as interrupt:
    print("stopped by", *interrupt.args)
"""


def run(folder, statement, number=signal.SIGINT, finaliser="stop()", seconds=30):
    script = COMMAND.format(statement=statement, number=int(number), finaliser=finaliser, seconds=seconds)
    (folder / "command.py").write_text(script)
    return subprocess.run([sys.executable, "-m", "command"], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "statement",
    [
        "stop()",
        "exec('stop()')",  # As when a dataclass is defined.
        "Finalised()",
        "os.register_at_fork(after_in_parent=stop); os.fork() or os._exit(0)",
    ],
)
def test_a_stop_signal_is_never_lost_and_leaves_the_exit_code_alone(tmp_path, statement, number):
    done = run(tmp_path, statement, number)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"stopped by {number:d}\n", "")


def test_a_finalisers_own_error_is_still_shown(tmp_path):
    done = run(tmp_path, "Finalised()", finaliser="1 / 0", seconds=0)
    assert (done.returncode, done.stdout) == (0, "")
    assert "ZeroDivisionError" in done.stderr
