"""Real torchrun, and hosts that are network namespaces of our own making."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from jobs import Host, wait_until
from support import SECONDS

LAUNCH = Path(__file__).parents[2] / "launch"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])


class Launcher:
    """A command that becomes torchrun. On leaving, it is killed along with its ranks."""

    def __init__(self, command, host=None, **variables):
        host = host or Host()
        Path(host.directory).mkdir(exist_ok=True)
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        inside = ["ip", "netns", "exec", host.namespace] if host.namespace else []
        self.process = psutil.Popen(
            [*inside, *command],
            cwd=host.directory,
            env={**os.environ, "PATH": PATH, **{k: str(v) for k, v in variables.items()}},
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    def ranks(self):
        return self.process.children() if self.process.poll() is None else []

    def kill(self):
        for process in [self.process, *self.ranks()]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def code(self):
        return self.process.wait(SECONDS)

    def text(self):
        return Path(self._log.name).read_text()

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.text()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, env={"PATH": PATH})


@contextmanager
def network(count, processes):
    """Hosts with a directory each, on a bridge that lies in a namespace too and leads nowhere.

    Raises CalledProcessError or OSError without the privilege or without iproute2.
    """
    switch = f"distsgda-{os.getpid()}"
    hosts = [
        Host(processes, f"host{n}", namespace=f"{switch}-{n}", address=f"10.213.0.{n + 1}")
        for n in range(count)
    ]
    with ExitStack() as cleanup:
        for name in (switch, *(host.namespace for host in hosts)):
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for host in hosts:
            peer = ["peer", "name", "eth0", "netns", host.namespace]
            ip("-n", switch, "link", "add", host.directory, "type", "veth", *peer)
            ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", host.namespace, "link", "set", interface, "up")
            plug(host, True)
        yield hosts


def plug(host, connected):
    """Off the bridge, a host's packets vanish and its own interface stays up."""
    switch, bridge = host.namespace.rpartition("-")[0], ["master", "bridge0"]
    ip("-n", switch, "link", "set", host.directory, "up", *(bridge if connected else ["nomaster"]))


def node(host, hosts, overrides, **variables):
    place = {"RENDEZVOUS": hosts[0].address, "NODES": len(hosts), "PROCESSES": host.processes}
    return Launcher([LAUNCH / "node.sh", *overrides], host, **place, **variables)
