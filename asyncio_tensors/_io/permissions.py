"""Who may read a file, and giving a new file no more readers than that. All of it blocks."""

import errno
import os
import stat
import struct
import sys
from contextlib import suppress
from typing import NamedTuple, Self

PRIVATE = 0o600
"""The mode of a new file until it is given its permissions."""

_NO_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_ACL = "system.posix_acl_access"
_ACL_ENTRY = struct.Struct("<HHI")
_OWNING_GROUP = 4


def _without_owning_group(acl: bytes) -> bytes:
    entries = _ACL_ENTRY.iter_unpack(acl[4:])
    kept = ((tag, 0 if tag == _OWNING_GROUP else rights, who) for tag, rights, who in entries)
    return acl[:4] + b"".join(_ACL_ENTRY.pack(*entry) for entry in kept)


class Permissions(NamedTuple):
    """A regular file's mode, owner, group and POSIX ACL."""

    mode: int
    owner: int
    group: int
    acl: bytes | None

    @classmethod
    def of(cls, path: str | None) -> Self | None:
        """None if there is no regular file at `path`."""
        try:
            if path is None or not stat.S_ISREG((status := os.stat(path)).st_mode):
                return None
        except OSError as error:
            if error.errno in _NO_FILE:
                return None
            raise
        acl = None
        if sys.platform == "linux":
            with suppress(OSError):  # it has none, as a rule
                acl = os.getxattr(path, _ACL)
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)

    def give_to(self, fd: int) -> None:
        """As far as is allowed. What is not allowed leaves the file more private, never less."""
        with suppress(OSError):  # here and below, a mount without permissions
            os.fchmod(fd, PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):
                os.removexattr(fd, _ACL)  # the folder's default, which the mode would switch on
        for owner in (-1, self.owner):  # only root may give a file away
            with suppress(OSError):
                os.fchown(fd, owner, self.group)
        mode, acl = self.mode, self.acl
        if os.fstat(fd).st_gid != self.group:  # the group's rights would go to other people
            common = mode & mode >> 3 & 0o7
            mode, acl = mode & 0o700 | common << 3 | common, acl and _without_owning_group(acl)
        with suppress(OSError):
            if sys.platform == "linux" and acl is not None:
                os.setxattr(fd, _ACL, acl)  # which sets the mode too
            else:
                os.fchmod(fd, mode)
