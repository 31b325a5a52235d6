"""Grows the slots without calling down the OOM killer."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ... import _native

_PROC = Path("/proc")
_CHUNK = 16 << 20
#: Left for the script, beyond the chunks that other ranks may be taking at this moment.
_MARGIN = 64 << 20
#: For each cgroup version: the limit, the use, and the prefix of totals in memory.stat.
_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}


def grow(descriptors: list[int], size: int) -> None:
    """Gives each slot at least `size` bytes of real memory, or leaves them all as they were."""
    before = {descriptor: os.fstat(descriptor).st_size for descriptor in descriptors}
    needed = missing = sum(max(size - length, 0) for length in before.values())
    margin = _MARGIN + min(_CHUNK, needed) * int(os.environ.get("LOCAL_WORLD_SIZE", 8))
    groups = cgroups()
    try:
        for descriptor, start in before.items():
            for offset in range(start, size, _CHUNK):
                # Other ranks are taking from the same memory.
                room, limit = min(_rooms(groups), default=(missing + margin, ""))
                if room < missing + margin:
                    free = max(room + needed - missing - margin, 0)
                    raise MemoryError(f"{limit} leaves {_words(free)} for it")
                length = min(_CHUNK, size - offset)
                os.posix_fallocate(descriptor, offset, length)
                missing -= length
    except (MemoryError, OSError) as error:
        for descriptor, start in before.items():
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, start)
        raise MemoryError(
            f"State.commit() needs {_words(needed)} more host memory on this rank, to keep "
            f"{len(descriptors)} snapshots of {_words(size)}, but {error}. Give the job more "
            "memory, run fewer ranks on each host, or put less in State."
        ) from None


def room() -> tuple[int, str] | None:
    """The bytes that the tightest limit allows, with its name."""
    return min(_rooms(cgroups()), default=None)


def cgroups() -> list[tuple[Path, int]]:
    """This process's memory cgroups and those above them, each with its version."""
    return _native.memory_cgroups(_PROC / "self")


def _rooms(groups: list[tuple[Path, int]]) -> Iterator[tuple[int, str]]:
    """The bytes that each limit still allows, with its name."""
    with contextlib.suppress(OSError, KeyError):
        yield _numbers(_PROC / "meminfo")["MemAvailable:"] * 1024, "the host's free memory"
    for folder, version in groups:
        limit_file, use_file, prefix = _FILES[version]
        try:
            limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
        except (OSError, ValueError):  # No controller here, or "max".
            continue
        cache = 0
        with contextlib.suppress(OSError):
            counts = _numbers(folder / "memory.stat")
            cache = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
        yield limit - use + cache, f"the container's limit of {_words(limit)} ({folder})"


def _numbers(file: Path) -> dict[str, int]:
    rows = (line.split() for line in file.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1}


def _words(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
