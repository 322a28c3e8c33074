"""Keeping appends safe from Linux's cached pages.

A mapping's page comes back whole. Past the end that the file had when the page was filled, it holds zeros, or an
append that Linux put in the wrong place. That must not replace what someone else has appended since.
"""

import mmap
import os

from chio_sandbox.brokers.files.fuse.nodes import Handle, Node
from chio_sandbox.linux import files, fuse

_MOST_OUTGROWN = 8


def note_filled(node: Node, end: int) -> None:
    # When a setattr's answer tells Linux of a larger size, it zeroes the page past the size that it knew.
    node.cached_end = max(node.cached_end, min(end, node.size_in_linux))


def note_outgrown(node: Node) -> None:
    if node.size_in_linux % mmap.PAGESIZE:
        node.outgrown = (*node.outgrown, node.size_in_linux)[-_MOST_OUTGROWN:]


def with_appends_restored(handle: Handle, offset: int, data: bytes | memoryview) -> bytes | memoryview:
    """Linux may learn of a larger size late, and zero a page's tail after we have filled it.

    So the first time that such a page comes back, a tail of only zeros from an outgrown size is not the worker's.
    """
    node = handle.node
    for size in [each for each in node.outgrown if offset <= each < offset + len(data)]:
        node.outgrown = tuple(each for each in node.outgrown if each != size)
        start, end = size - offset, min(size - offset + -size % mmap.PAGESIZE, len(data))
        if not any(data[start:end]):
            appended = os.pread(handle.fd, end - start, size)
            data = b"".join((data[:start], appended, data[start + len(appended) :]))
    return data


def worth_writing_back(handle: Handle, offset: int, data: bytes | memoryview) -> bytes | memoryview:
    known = max(handle.node.cached_end - offset, 0)
    if known >= len(data):
        return data
    # Where the file only grew by truncate or fallocate, Linux's zeros were right.
    unseen = os.pread(handle.fd, len(data) - known, offset + known)
    return data[:known] if unseen.strip(b"\0") else data


def write(
    handle: Handle, offset: int, data: bytes | memoryview, appends: bool, origin: int, linux: fuse.Abilities
) -> int:
    """`offset` is where Linux takes the data to go. Only the host knows where an append does go."""
    node = handle.node
    written = files.append(handle.fd, data) if appends else os.pwrite(handle.fd, data, offset)
    node.size_in_linux = max(node.size_in_linux, offset + written)
    if origin & fuse.PAST_THE_CACHE:
        if not linux.mixes_cached_and_uncached and len(node.handles or ()) > 1:
            node.has_old_pages = True  # Linux itself notices only a new mtime, and its clock is coarse
    elif appends and os.lseek(handle.fd, 0, os.SEEK_CUR) != offset + written:
        node.cached_end = min(node.cached_end, offset)
    elif written:
        note_filled(node, offset + written)
    return written
