"""An open fork, as the supervisor hands it to the broker."""

from msgspec import Struct


class Layers(Struct, frozen=True):
    """Descriptors, which stay the supervisor's to close."""

    merged: int  # the top of the tree that the worker sees
    upper: int  # of what the fork has changed
    lower: int  # of the project
    originals: int  # the list of what each path held before, open for appending
    contents: int  # likewise, the bytes that it held
    manifest: int | None = None  # if `merged` is a copy and no overlayfs
