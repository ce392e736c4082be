"""Reads sources and shapes as users write them."""

import os
import re
from contextlib import suppress
from pathlib import Path

from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config.user_files import as_stored, locate, read_file
from dawn_dist.frontends.sources import DEFAULT_FUNCTION, SUFFIXES, Input, Kind, Source
from dawn_dist.plan import limits
from dawn_dist.plan.model import DType
from dawn_dist.plugins import packages

_FORMS = "hf:org/name, hf:./folder, file.py:function, or an .onnx, .pt2, .mlir, .mlirbc, .ttir or .ttgir file"
_REVISION = r"\w[\w.-]*(?:/\w[\w.-]*)*"
_REPOSITORY = re.compile(rf"(?P<name>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>{_REVISION}))?", re.ASCII)
_PYTHON = re.compile(r"(?P<file>.+\.py)(?::(?P<function>[^/]*))?", re.DOTALL)
_SHAPE = re.compile(r"(?P<sizes>(?:[0-9]{1,18}x)*)(?P<dtype>[a-wyz][a-wyz0-9.]*)")
_DTYPES = {name: dtype for dtype in DType for name in (str(dtype), dtype.long_name)}
# Plain `float` and `int` are left out: their widths differ from one library to the next.
_NICKNAMES = {"fp16": "f16", "fp32": "f32", "fp64": "f64", "half": "f16", "double": "f64", "long": "i64", "i1": "bool"}
_HUB_FILE = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)/((?:\w[\w.-]*/)*\w[\w.-]*\.onnx)(?:@({_REVISION}))?", re.ASCII)


def is_source(text: str) -> bool:
    """Whether a command's argument is one model's source, as opposed to a zoo file."""
    return not text.endswith(".toml") and (":" in text or text.endswith((".py", *SUFFIXES)))


def parse_source(text: str, base: Path) -> Source:
    """Paths start at `base`. Whether they lead anywhere is left to `preflight`."""
    if text[:3].lower() == "hf:":
        return _hugging_face(text[3:].lstrip(), base)
    scheme, colon, rest = text.partition(":")
    if colon and not scheme.endswith(".py") and scheme in packages.names(packages.FRONT_ENDS):
        return Source(Kind.ADDED, str(locate(rest, base)), function=scheme, folder=str(base.resolve()))
    if match := _PYTHON.fullmatch(text):
        function = match["function"] or DEFAULT_FUNCTION
        path = locate(match["file"], base)
        return Source(Kind.PYTHON, str(path), function=function, folder=str(base.resolve()), uses_jax=_uses_jax(path))
    if kind := SUFFIXES.get(Path(text).suffix):
        # A link keeps its own name and neighbours: in the hub's cache, it leads to a file that is named by its hash.
        locate(text, base)  # Refuses what can be no path.
        return Source(kind, str(as_stored(locate(str(Path(text).parent), base) / Path(text).name)))
    guess = _guess_source(text, base)
    raise UsageError(f"{text!r} is not a source; " + (f"did you mean {guess!r}?" if guess else f"write {_FORMS}"))


def parse_input(name: str, text: str) -> Input:
    """Reads a shape and a type such as `1x128xi64`."""
    match = _SHAPE.fullmatch(with_crosses(text))
    if match is None:
        hint = "; give each size as a number, and name those that vary in `dynamic`" if "?" in text else ""
        raise UsageError(f"{text!r} is not a shape and a type such as '1x128xi64' or '1x3x224x224xf32'{hint}")
    # Only among other bare commas, as in "1,128,i64", is one before three digits sure to separate two sizes.
    if re.search("[0-9],[0-9]{3}(?![0-9])", text) and re.search(r"[xX×*]|,[\s0]", text):
        raise UsageError(f"a comma in {text!r} may separate sizes or thousands; write it like '1x1024xf32'")
    if (dtype := find_dtype(match["dtype"])) is None:
        raise UsageError(unknown("element type", match["dtype"], _DTYPES))
    shape = tuple(map(int, match["sizes"].split("x")[:-1]))
    if 0 in shape:
        raise UsageError(f"{text!r} has a size of 0; every size must be at least 1")
    if excess := limits.tensor_excess(shape):
        raise UsageError(f"it {excess}")
    return Input(name, dtype, shape)


def with_crosses(text: str) -> str:
    """Sizes with a plain `x` between them, in place of `X`, `×`, `*` or a comma, and of the spaces around those."""
    return "x".join(part.strip() for part in re.split("[x×*,]", text.lower()))


def find_dtype(text: str) -> DType | None:
    """Takes Dawn's names, and those of numpy, PyTorch and JAX."""
    name = re.sub(r"^(torch|numpy|np|jnp)\.", "", text.strip().lower())
    return _DTYPES.get(_NICKNAMES.get(name, name))


def _hugging_face(text: str, base: Path) -> Source:
    # As in `transformers`, a checkpoint that is here goes before a repository of the same name.
    if text.startswith((".", "/", "~")) or (text and os.access(locate(text, base) / "config.json", os.F_OK)):
        return Source(Kind.CHECKPOINT, str(locate(text, base)))
    if match := _HUB_FILE.fullmatch(text):
        return Source(Kind.HUB, match[1], revision=match[3], file=match[2])
    if match := _REPOSITORY.fullmatch(text):
        return Source(Kind.HUB, match["name"], revision=match["revision"])
    raise UsageError(f"{'hf:' + text!r} is not hf:org/name, hf:org/name@revision or hf:./folder")


def _uses_jax(path: Path) -> bool:
    with suppress(UsageError):
        return set(re.findall(rb"(?m)^(?:import|from) +(jax|torch)\b", read_file(path))) == {b"jax"}
    return False


def _guess_source(text: str, base: Path) -> str | None:
    before, _, after = text.rpartition(":")
    if os.access(locate(text, base) / "config.json", os.F_OK):
        return f"hf:{text}" if text.startswith((".", "/", "~")) else f"hf:./{text}"
    if before and os.access(locate(f"{before}.py", base), os.F_OK):
        return f"{before}.py:{after}"
    repository = after.removeprefix("//").removeprefix("huggingface.co/")
    return f"hf:{repository}" if "/" in repository and _REPOSITORY.fullmatch(repository) else None
