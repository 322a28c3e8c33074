"""Joining a run's layers to its file broker."""

from msgspec import Struct

from chio_sandbox.brokers.files.access import Host
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.guards.git.pointers import Made


class Routing(Struct, frozen=True):
    """What the quarantine needs of the file broker. Paths are as grants spell them.

    `host` tells a fork, and the recorder for undo, of each change that the quarantine lets through to the host.
    """

    host: Host
    provenance: Provenance
    made: Made  # so that no later run takes a worker's file for the user's
