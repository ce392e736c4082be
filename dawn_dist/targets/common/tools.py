"""Runs an assembler or a linker that a pip package ships."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from dawn_dist import activity, extras
from dawn_dist.errors import StageError


@dataclass(frozen=True)
class Tool:
    name: str
    distribution: str
    """Its version is in the stage's key, which is why a tool is never taken from `PATH`."""
    file: str
    extra: str

    def run(self, arguments: Sequence[str], source: bytes) -> tuple[bytes, str]:
        """The file `output` that it makes of the file `input`, and what it printed. The names keep binaries equal."""
        try:
            path = str(metadata.distribution(self.distribution).locate_file(self.file))
        except metadata.PackageNotFoundError:
            raise StageError(f"this target needs {self.name}; {extras.advice(self.extra)}") from None
        activity.begin(self.name)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "input").write_bytes(source)
            done = subprocess.run([path, *arguments], cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode:
                raise StageError(
                    f"{self.name} ended with status {done.returncode}: {done.stderr.strip()}", step=self.name
                )
            return Path(folder, "output").read_bytes(), done.stdout + done.stderr
