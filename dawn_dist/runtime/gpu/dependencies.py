"""Which launches must wait for which."""

from collections.abc import Iterable, Iterator, Set


def dependencies(accesses: Iterable[tuple[Set[int], Set[int]]]) -> Iterator[tuple[int, ...]]:
    """For the buffers that each launch reads and writes, the earlier launches that it must follow directly.

    Two launches keep their order if one writes what the other reads or writes. No edge is given that others imply.
    """
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    ancestors: list[int] = []  # A bit for each launch.
    for number, (reads, writes) in enumerate(accesses):
        needed = {writer[buffer] for buffer in reads | writes if buffer in writer}
        needed.update(reader for buffer in writes for reader in readers.pop(buffer, ()))
        direct, followed = [], 0
        for earlier in sorted(needed, reverse=True):
            if not followed >> earlier & 1:
                direct.append(earlier)
                followed |= ancestors[earlier] | 1 << earlier
        ancestors.append(followed)
        writer |= dict.fromkeys(writes, number)
        for buffer in reads:
            readers.setdefault(buffer, []).append(number)
        yield tuple(direct)
