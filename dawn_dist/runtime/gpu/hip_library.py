"""Which copy of HIP to use. Two in one process know nothing of each other's streams and memory."""

from importlib.machinery import PathFinder
from pathlib import Path

NAME = "libamdhip64.so"


def loaded() -> list[str]:
    maps = Path("/proc/self/maps")
    mapped = (line.split(maxsplit=5)[-1] for line in maps.read_text().splitlines()) if maps.exists() else ()
    return sorted({path for path in mapped if Path(path).name.startswith(NAME)})


def shared() -> str | None:
    """The copy that this process has, or else the one in PyTorch's wheel, which importing that would load."""
    torch = PathFinder.find_spec("torch")
    bundled = (Path(folder, "lib", NAME) for folder in (torch and torch.submodule_search_locations) or ())
    return next(iter([*loaded(), *(str(path) for path in bundled if path.exists())]), None)
