"""What the computer that this process runs on has to give."""

import os
import resource
from contextlib import suppress


def usable_cores() -> int:
    """A scheduler or a container may allow fewer than there are."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_memory() -> int:
    """In bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def allow_many_files(process: int = 0) -> int:
    """Raises the usual limit of 1,024 open files as far as it goes, by default for this process. Gives the limit."""
    with suppress(ValueError, OSError):
        most = resource.prlimit(process, resource.RLIMIT_NOFILE)[1]
        resource.prlimit(process, resource.RLIMIT_NOFILE, (most, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
