"""What the computer that this process runs on has to give."""

import math
import os
import resource
from contextlib import suppress


def usable_cores() -> int:
    """A scheduler or a container may allow fewer than there are."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def physical_memory() -> int:
    """In bytes."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def allow_many_files() -> float:
    """Raises the usual limit of 1,024 open files as far as it goes, and gives the limit."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return math.inf if most == resource.RLIM_INFINITY else most


def allow_parent_many_files() -> None:
    with suppress(ValueError, OSError, AttributeError):  # only Linux can
        _, most = resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)
        resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (most, most))
