"""What each HTTP broker may ask of the launcher."""

import os
import pickle
import re
from collections.abc import Mapping

from chio_sandbox.brokers.launcher import Program, Table, UnixSocket
from chio_sandbox.brokers.tools import servers
from chio_sandbox.kernel import network
from chio_sandbox.kernel.credentials import FETCH, PUSH, SSH_REPOSITORY
from chio_sandbox.linux import own_python
from chio_sandbox.planning.spec import RunSpec

_SECONDS_TO_SEAL = 8
_SSH_AT_ONCE = 32
_SSH_OPTIONS = """
    BatchMode=yes ClearAllForwardings=yes ForwardAgent=no ForwardX11=no Tunnel=no PermitLocalCommand=no
    RemoteCommand=none ControlMaster=no EscapeChar=none ConnectTimeout=30 SendEnv=GIT_PROTOCOL
""".split()  # noqa: SIM905


def tool_servers(spec: RunSpec, environ: Mapping[str, str]) -> Table:
    """By name. One with a grant of its own starts as a supervisor, which gets all of `environ`."""
    table: Table = {}
    for name, server in spec.servers.items():
        if server.grant is not None:
            command, job = own_python.command("chio_sandbox.runs.tool_server"), pickle.dumps(spec.server_runs[name])
            table[re.escape(name.encode())] = Program(command, {**environ}, job=job, seconds_to_end=_SECONDS_TO_SEAL)
        elif server.command and not servers.unusable(server, environ):
            home = {"HOME": environ["HOME"]} if "HOME" in environ else {}
            variables = home | servers.environment(server, environ)
            table[re.escape(name.encode())] = Program(server.command, variables, server.cwd)
    return table


def sockets(spec: RunSpec, environ: Mapping[str, str]) -> Table:
    """By number, in one byte."""
    return {re.escape(bytes([n])): UnixSocket(each.real, each.identity) for n, each in enumerate(spec.sockets)}


def ssh(spec: RunSpec, environ: Mapping[str, str]) -> Table:
    """By credential, host and version of git's protocol. The broker adds one of git's services, and a repository."""
    table: Table = {}
    for name, credential in spec.credentials.items():
        for target in credential.settings.rules.ssh if credential.ssh_command else ():
            user, _, place = target.partition("@")
            host, port = network.split_target(place)
            options = ["-T", *(f"-o{each}" for each in _SSH_OPTIONS), f"-l{user}", *([f"-p{port}"] if port else [])]
            for version, services in (("", f"{FETCH}|{PUSH}"), ("version=2", FETCH)):
                pattern = re.escape(f"{name} {target} {version} ") + f"((?:{services}) '{SSH_REPOSITORY}')"
                table[os.fsencode(pattern)] = Program(
                    [*credential.ssh_command, *options, "--", host],
                    credential.ssh_variables | {"GIT_PROTOCOL": version},
                    has_sockets=True,
                    at_once=_SSH_AT_ONCE,
                    seconds_to_end=0,
                )
    return table
