"""Stand-ins for machines: each has an address, sshd, a home, a /tmp and process ids of its own.

They share a bridge with the operator's machine, and none has a default route.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.endpoint import eventually

ROOT = Path(__file__).parents[3]
PYTHONPATH = f"{ROOT}:{Path(__file__).with_name('yielding')}"
OPERATOR = "192.0.2.1"

# An idle Ray polls with a good part of a core, and tests share two.
_BASHRC = """\
export PYTHONPATH={path} RAY_SERVE_CONTROL_LOOP_INTERVAL_S=1 RAY_enable_metrics_collection=0
export RAY_task_events_report_interval_ms=0 RAY_raylet_report_resources_period_milliseconds=1000
export RAY_enable_worker_prestart=0 RAY_prestart_worker_first_driver=0 REPORTER_UPDATE_INTERVAL_MS=60000
export RAY_memory_monitor_refresh_ms=0 AUTOSCALER_UPDATE_INTERVAL_S=2
"""
# What the tests need from /tmp and from root's home is put back, at the same path.
_BOOT = """\
set -e
mount -t tmpfs none /run
mkdir -p /run/sshd /run/own /run/kept
mount --bind "$1" /run/own
shift
n=0; for kept; do n=$((n+1)); mkdir /run/kept/$n; mount --bind "$kept" /run/kept/$n; done
cd /
mount -t tmpfs none /tmp
mount -t tmpfs none /dev/shm
mount --bind /run/own/home /root
n=0; for kept; do n=$((n+1)); mkdir -p "$kept"; mount --bind /run/kept/$n "$kept"; done
ip link set lo up
/usr/sbin/sshd -f /run/own/sshd_config
until [ -s /run/sshd.pid ]; do sleep 0.1; done
touch /run/own/up
while :; do sleep 600 & wait; done
"""
_SSHD_CONFIG = """\
HostKey /run/own/key
AuthorizedKeysFile /run/own/key.pub .ssh/authorized_keys
PermitRootLogin yes
StrictModes no
UsePAM no
"""


def unavailable():
    if os.getuid() != 0 or not (Path("/usr/sbin/sshd").exists() and shutil.which("rsync")):
        return "it needs root, sshd and rsync"
    if subprocess.run(
        ["unshare", "--net", "--pid", "--fork", "--mount", "ip", "link", "add", "type", "veth"]
    ).returncode:
        return "this system allows no namespaces"
    return None


class Machine:
    def __init__(self, folder, address, key, shared, switch=None):
        self.folder, self.address, self._switch = folder, address, switch
        self.home = folder / "home"
        (self.home / ".ssh").mkdir(parents=True)
        (self.home / ".bashrc").write_text(_BASHRC.format(path=shlex.quote(PYTHONPATH)))
        (folder / "sshd_config").write_text(_SSHD_CONFIG)
        shutil.copy(key, folder / "key")
        if address == OPERATOR:
            shutil.copy(key, self.home / ".ssh" / "id_ed25519")
        shutil.copy(f"{key}.pub", folder / "key.pub")
        needed = {ROOT, Path(sys.prefix), Path(sys.base_prefix), *shared}
        self._kept = sorted(str(path) for path in needed if path.parts[1] in ("tmp", "root"))
        self._boots = 0
        self.boot()

    def boot(self):
        """With the same home, and an empty /tmp."""
        (self.folder / "up").unlink(missing_ok=True)
        namespaces = ["--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
        self._process = psutil.Popen(
            ["unshare", *namespaces, "bash", "-c", _BOOT, "boot", self.folder, *self._kept]
        )
        eventually((self.folder / "up").exists)
        self._init, self._boots = self._process.children()[0], self._boots + 1
        number = self.address.rpartition(".")[2]
        mac = f"02:00:00:00:00:{int(number):02x}"
        if self._switch is None:
            # Left to itself, a bridge borrows a port's address, and loses a minute's packets with that port.
            self._ip(f"link add name cable address {mac} type bridge")
        else:
            # Closing sockets keep the last boot's network alive, which would refuse this one's callers.
            self._switch._ip(f"link delete p{number}-{self._boots - 1}", check=False)
            port = f"p{number}-{self._boots}"
            self._switch._ip(
                f"link add name {port} type veth peer name cable address {mac} netns {self._init.pid}"
            )
            self._switch._ip(f"link set {port} master cable up")
        self._ip(f"address add {self.address}/24 dev cable")
        self._ip("link set cable up")

    def pull_plug(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._process.wait()

    def run(self, line, check=True, timeout=600, **env):
        """In a shell as the operator would have it there."""
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        done = subprocess.run(
            ["nsenter", "--all", f"--target={self._init.pid}", "bash", "-c", f"cd; . ~/.bashrc; {line}"],
            env={"HOME": "/root", "PATH": path, "TERM": "dumb", "LANG": "C.UTF-8", **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        said = f"{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
        assert not (check and done.returncode), f"exit code {done.returncode} from {line}\n{said}"
        return done

    def export(self, **variables):
        """To every later shell, which expands the values."""
        with (self.home / ".bashrc").open("a") as bashrc:
            bashrc.writelines(f"export {name}={value}\n" for name, value in variables.items())

    def processes(self):
        """The id and the name of each but its init, sshd and their like."""
        found = {}
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (
                    process.name() not in ("sshd", "sleep", "ssh")
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    found[process.pid] = " ".join(process.cmdline()).strip()
        return found

    def _ip(self, words, check=True):
        command = ["nsenter", "--net", f"--target={self._init.pid}", "ip", *words.split()]
        subprocess.run(command, check=check, stderr=None if check else subprocess.DEVNULL)


@contextlib.contextmanager
def machines(folder, addresses, shared=()):
    """The operator's, then one for each address. All see the folders in `shared`."""
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    made = []
    try:
        for address in (OPERATOR, *addresses):
            made.append(Machine(folder / address, address, key, shared, made[0] if made else None))
        yield made
    finally:
        for machine in made:
            machine.pull_plug()
