"""What a stage's process prints. Its standard output and error are one file, which is read back here."""

import os
import sys
from contextlib import suppress

from dawn_dist.frontends.deps import reads

_MOST_BYTES = 1 << 20


class Printed:
    """Nothing is redirected, so the last words of a pass that crashes still reach its failure."""

    def __init__(self) -> None:
        self._read = _size()

    def take(self) -> str:
        """All since this was made, or since the last call."""
        start, self._read = self._read, _size()
        with suppress(OSError):
            if (size := self._read - start) > 0:
                text = reads.masked(os.pread(1, min(size, _MOST_BYTES), start).decode(errors="replace"), os.environ)
                # The cut may have left half of a secret in the last line.
                return text if size <= _MOST_BYTES else text.rpartition("\n")[0] + "\n… the rest was not kept\n"
        return ""


def _size() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    return os.fstat(1).st_size
