"""Detects network file systems whose locks do not reach other machines, from the mount table."""

import os
import re
from pathlib import Path
from typing import Literal

LockKind = Literal["posix", "flock"]  # SQLite takes POSIX locks, and crash logs take flocks

_TABLE = Path("/proc/self/mounts")
# Mount options of NFS, Lustre, OCFS2, GFS2 and SMB.
_LOCAL_LOCK_OPTIONS = {"nolock", "local_lock=all", "localflock", "localflocks", "nobrl"}
# These lock locally, at least by default, and no option in the table says so.
_LOCAL_LOCK_TYPES = {"beegfs", "fuse"}
# The FUSE file systems that pass locks to their server, or that cover a local disk.
_SAFE_FUSE_TYPES = {"fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs", "fuse.fuse-overlayfs", "fuse.squashfuse"}


def has_local_locks(folder: Path, lock: LockKind) -> bool:
    """The folder need not exist yet."""
    try:
        lines = os.fsdecode(_TABLE.read_bytes()).split("\n")
    except OSError:
        return False
    real, depth, found = Path(os.path.realpath(folder)), 0, False
    local_options = {*_LOCAL_LOCK_OPTIONS, f"local_lock={lock}"}
    for _, escaped, kind, options, *_ in (fields for line in lines if len(fields := line.split(" ")) > 3):
        point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped))
        if real.is_relative_to(point) and len(point.parts) >= depth:  # a later mount hides an earlier one
            depth = len(point.parts)
            by_type = kind.partition(".")[0] in _LOCAL_LOCK_TYPES and kind not in _SAFE_FUSE_TYPES
            found = by_type or not local_options.isdisjoint(options.split(","))
    return found
