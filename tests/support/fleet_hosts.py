"""Test hosts on one bridge, each with its own network, processes, home, state directory and Ray node.

Use it only under `ISOLATED`, where there is no route out, and whose end takes every process with it.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ISOLATED = ("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
HEAD, LEDGER = "10.77.0.1", "10.77.0.2"
RAY = f"{HEAD}:6379"
_TOKEN = os.urandom(32).hex()


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def until(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.2)
    return found


def build_network():
    assert os.getpid() == 1, "this is not in namespaces of its own"
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run"], check=True)
    os.mkdir("/run/ray")
    for words in ("link set lo up", "link add lan type bridge", "link set lan address 02:00:00:00:00:01 up"):
        ip(words)
    for address in (HEAD, LEDGER):
        ip(f"address add {address}/24 dev lan")


class Host:
    """Number 1 is the head, in the outer network."""

    def __init__(self, top, name, number, ledger_url):
        self.name, self.address, self.home = name, f"10.77.0.{number}", top / name
        self.home.mkdir()
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray's head asks which cloud it is in
        self.env = {
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin:/usr/sbin",
            "HOME": str(self.home),
            "CHIO_HOME": str(self.home / "state"),
            "CHIO_LEDGER": ledger_url,
            "LANG": "C.UTF-8",
            "PROVIDER_KEY": f"the-made-up-key-of-{name}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # or other work on this machine would starve the tasks
        }
        self._inside = () if self.address == HEAD else ("ip", "netns", "exec", name)
        if self._inside:
            ip(f"netns add {name}")
            ip(f"link add to-{name} type veth peer name eth0 netns {name}")
            ip(f"link set to-{name} master lan up")
            for words in ("link set lo up", "link set eth0 up", f"address add {self.address}/24 dev eth0"):
                ip(f"-n {name} {words}")

    def ctl(self, *words):
        command = [*self._inside, BIN / "chioctl", *words]
        return subprocess.run(
            command, env=self.env, cwd=self.home, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def start_ray(self, cpus):
        role = ("--address", RAY) if self._inside else ("--head", "--include-dashboard=false", "--temp-dir=/run/ray")
        ray = [BIN / "ray", "start", "--block", *role, f"--node-ip-address={self.address}", f"--num-cpus={cpus}"]
        ray += ["--num-gpus=0", '--resources={"TPU": 0}', f"--object-store-memory={100 << 20}"]
        own = ("unshare", "--pid", "--uts", "--fork", "--kill-child", "--mount-proc")
        boot = ("sh", "-ec", f'hostname {self.name}; mount -t tmpfs tmpfs /run/ray; "$@" & wait', "-")
        with open(self.home / "ray.log", "wb") as log:
            command = [*self._inside, *own, *boot, *ray] if self._inside else ray
            self._process = subprocess.Popen(command, env={**self.env, "PYTHONUNBUFFERED": "1"}, stdout=log, stderr=log)

    def wait_for_ray(self):
        def has_started():
            said = (self.home / "ray.log").read_text()
            assert self._process.poll() is None, said
            return "Ray runtime started" in said

        until(has_started, f"Ray on {self.name}")

    def kill(self):
        """As a power cut: nothing more leaves the host, not even the end of a connection."""
        ip(f"link set to-{self.name} down")
        for init in psutil.Process(self._process.pid).children():
            init.kill()
        self._process.wait()

    def cut_from_ledger(self):
        """Its packets go to a card that doesn't exist."""
        ip(f"-n {self.name} neighbour replace {LEDGER} lladdr 02:00:00:00:00:99 nud permanent dev eth0")

    def mend(self):
        ip(f"-n {self.name} neighbour delete {LEDGER} dev eth0")
