"""The folder of finished builds.

A file enters it whole, by a rename, and its name is a digest of all that went into it. So whatever is there is right,
whichever builds have failed, were killed or are running. The lock only saves ranks from doing the same work.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from moefuse._build.toolchain import BuildError, say


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def root() -> Path:
    from torch.utils.cpp_extension import get_default_build_root  # It would slow down `import moefuse`.

    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root()).absolute() / "moefuse"


@contextmanager
def workshop(folder: Path) -> Iterator[Path]:
    """Waits for other builds in `folder`, then gives an empty folder inside it for as long as this one lasts.

    It is a new one each time, because the compilers of a killed process may still be writing to theirs.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise BuildError(f"cannot write to {folder} ({error.strerror}): name another in TORCH_EXTENSIONS_DIR") from None
    prefix = f"building-{digest(platform.node())}-"  # On some shared file systems a lock holds on its own host only.
    with lock:
        if _acquire(lock.fileno()):
            for abandoned in folder.glob(f"{prefix}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=folder, ignore_cleanup_errors=True) as directory:
            yield Path(directory)


def keep(file: Path, destination: Path) -> None:
    with file.open("rb") as finished:
        os.fsync(finished.fileno())  # or a crash could leave the name without the contents
    if not destination.exists():  # Another host may have been quicker, and be using its file.
        file.replace(destination)


def _acquire(lock: int) -> bool:
    """False where the file system has no locks. The system releases one however its holder ends."""
    with suppress(OSError):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("waiting for another process's build")
            fcntl.flock(lock, fcntl.LOCK_EX)
        return True
    return False
