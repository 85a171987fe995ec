"""A lock between processes that ends with its holder and leaves no file behind.

On POSIX this does not use filelock, whose versions differ on whether they remove the file, and which gives no safe
way to remove it from outside.
"""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LONGEST_PAUSE_SECONDS = 0.1
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockTimeout(Exception):
    pass


if sys.platform == "win32":

    @contextmanager
    def locked(path: str, timeout: float) -> Iterator[bool]:
        import filelock

        try:
            held = filelock.FileLock(path).acquire(timeout=timeout)
        except filelock.Timeout:
            raise LockTimeout from None
        with held:
            yield True

else:
    import fcntl

    _open_descriptors: set[int] = set()

    def _close_in_child() -> None:
        # A forked child shares its parent's locks, and would keep them after the parent's death.
        while _open_descriptors:
            os.close(_open_descriptors.pop())

    os.register_at_fork(after_in_child=_close_in_child)

    @contextmanager
    def locked(path: str, timeout: float) -> Iterator[bool]:
        """Hold the lock at `path`. Gives False, and excludes nobody, on a file system that has no locks."""
        deadline = time.monotonic() + timeout
        pause = 0.001
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            _open_descriptors.add(descriptor)
            try:
                exclusive = _try_lock(descriptor, path)
                if exclusive is not None:
                    try:
                        yield exclusive
                    finally:
                        with suppress(FileNotFoundError):
                            os.unlink(path)
                    return
            finally:
                _open_descriptors.discard(descriptor)
                os.close(descriptor)
            if time.monotonic() >= deadline:
                raise LockTimeout
            # flock has no timed wait.
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _try_lock(descriptor: int, path: str) -> bool | None:
        """True if the lock is ours, False if there are no locks, None to try again."""
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have removed the file since we opened it.
            return os.path.samestat(os.fstat(descriptor), os.stat(path)) or None
        except OSError as error:
            if error.errno in _NO_LOCKS_HERE:
                return False
            if error.errno in (errno.EAGAIN, errno.EACCES, errno.ENOENT, errno.ESTALE):
                return None
            raise
