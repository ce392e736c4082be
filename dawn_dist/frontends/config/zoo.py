"""The models that a command line names, directly or through zoo files. All that is wrong is a one-line `UsageError`."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dawn_dist.errors import UsageError, unknown
from dawn_dist.frontends.config import custom, folders, notation, preflight, settings, user_files
from dawn_dist.frontends.config.checks import MistakeError, at, expect, under
from dawn_dist.frontends.config.toml_file import TomlFile
from dawn_dist.frontends.sources import Kind, Source
from dawn_dist.plan import limits
from dawn_dist.plan.model import DType
from dawn_dist.plan.overrides import Override, UserFile
from dawn_dist.targets import registry

DEFAULT_TARGETS = ("cpu",)
TOP_KEYS = ("targets", "plugins", "custom", "defaults", "models")
_NO_SOURCES = {
    **dict.fromkeys(
        (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl"),
        "is a checkpoint, which Dawn does not read alone; load it in a function and give file.py:function, "
        "give its folder as hf:./folder, or export the model as .pt2 or .onnx",
    ),
    **dict.fromkeys(
        (".gguf", ".tflite", ".h5", ".keras", ".pb"), "is in a format that Dawn does not read; convert it to .onnx"
    ),
    ".dawn": "is a program that is already compiled; open it with dawn_dist.load",
}
"""By suffix, what is wrong with files that would otherwise be read as zoo files."""
_BY_STAGE = ("time_limit", "memory_limit")
# Persian and the scripts of India spell words with joiners, and Chinese and Japanese have a space of their own.
_IN_WORDS = re.compile("[\u200c\u200d\u3000]")


@dataclass(frozen=True)
class Model:
    name: str
    source: Source
    targets: tuple[str, ...]
    tolerance: float | None = None
    halves: Mapping[str, DType] = dataclasses.field(default_factory=dict)
    """The half-precision type for each kind of target that has one."""
    tile: str | None = None
    """The block tile of its contractions on a GPU, where the user chose one."""
    time_limits: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """The keys are names of stages."""
    memory_limits: Mapping[str, int] = dataclasses.field(default_factory=dict)
    plugins: tuple[UserFile, ...] = ()
    custom: tuple[Override, ...] = ()
    refusal: str | None = None
    """Why something that a folder holds cannot be imported. It fails alone, since the user did not name it."""

    def imports(self) -> dict[Source, tuple[str, ...]]:
        """Its source in each type that a target asks for, with those targets."""
        found: dict[Source, tuple[str, ...]] = {}
        for target in self.targets:
            source = dataclasses.replace(self.source, dtype=self.halves.get(registry.kind(target)))
            found[source] = (*found.get(source, ()), target)
        return found


@dataclass(frozen=True)
class _Origin:
    """Where the user wrote a model."""

    place: str
    file: TomlFile | None = None

    def __str__(self) -> str:
        return f"{self.file.name}: {self.place}" if self.file else self.place

    @contextmanager
    def blamed(self, name: str) -> Iterator[None]:
        with self.file.blamed() if self.file else nullcontext(), at(self.place, "models", name):
            yield


def read_models(
    arguments: Sequence[str],
    *,
    targets: Sequence[str] = (),
    dtype: str | None = None,
    only: Sequence[str] = (),
    base: Path | None = None,
    trust: bool = False,
    holder: folders.Holder | None = None,
) -> tuple[Model, ...]:
    """Each argument is a zoo file, one source, a folder or a glob, and starts at `base`.

    `targets` and `dtype` replace every model's own, and `only` keeps the models whose names match one of its globs.
    """
    if not arguments:
        raise UsageError("name a zoo file, a model file, a folder, hf:org/name or file.py:function")
    chosen: dict[str, Any] = {"targets": settings.targets(list(targets))} if targets else {}
    if dtype is not None:
        with at("--dtype"):
            chosen["halves"] = settings.halves(dtype)
    found: dict[str, tuple[Model, _Origin]] = {}
    for argument in arguments:
        for model, origin in _read_argument(argument, base or Path.cwd(), trust, holder):
            earlier, where = found.setdefault(model.name, (model, origin))
            if earlier != model:
                raise UsageError(
                    f"two models are named {model.name!r} ({where} and {origin}); give each its own name in a zoo file"
                )
        _check_count(len(found))
    models = []
    for name in _select(found, only):
        model, origin = found[name]
        if not model.refusal:
            with origin.blamed(name):
                preflight.check_files(model.source)
        models.append(dataclasses.replace(model, **chosen))
    return tuple(models)


def parse_limits(key: str, texts: Sequence[str]) -> dict[str, Any]:
    """By stage. Each text is a limit, or `STAGE=` and a limit, which goes before one for all stages."""
    by_stage: dict[str, Any] = {}
    stages = [text.rpartition("=")[0].strip() for text in texts]
    for text in sorted(texts, key=lambda text: "=" in text):
        stage, equals, limit = text.rpartition("=")
        with at(f"--{key.replace('_', '-')}"):
            if stages.count(stage.strip()) > 1:
                raise UsageError(f"the limit for {stage.strip() or 'all stages'} is given twice")
            by_stage |= settings.READERS[key]({stage.strip(): limit} if equals else limit)
    return by_stage


def _select(names: Collection[str], globs: Sequence[str]) -> list[str]:
    chosen = set() if globs else set(names)
    for glob in globs:
        matches = {name for name in names if name == glob or fnmatchcase(name, glob)}
        if not matches:
            raise UsageError(f"--only: {unknown('model', glob, names)}")
        chosen |= matches
    return [name for name in names if name in chosen]


def _check_count(models: int) -> None:
    if models > limits.MODELS:
        raise UsageError(f"there are {models:,} models, and the limit for one run is {limits.MODELS:,}; split them up")


def _read_argument(
    argument: str, base: Path, trust: bool, holder: folders.Holder | None
) -> list[tuple[Model, _Origin]]:
    if folders.is_collection(argument, base):
        return [
            (Model(name, source, DEFAULT_TARGETS, refusal=refusal), _Origin(source.location))
            for name, source, refusal in folders.find(argument, base, trust=trust, holder=holder)
        ]
    path = user_files.locate(argument, base)
    is_repository = not path.parent.exists() and not path.suffix and argument.count("/") == 1
    if notation.is_source(argument) or is_repository:
        source = folders.with_examples(notation.parse_source(argument, base))
        return [(Model(source.default_name, source, DEFAULT_TARGETS), _Origin(argument))]
    if path.suffix.lower() in _NO_SOURCES:
        raise UsageError(f"{argument!r} {_NO_SOURCES[path.suffix.lower()]}")
    file = TomlFile(path, argument)
    with file.blamed():
        return [(model, _Origin(f"models.{model.name}", file)) for model in _read_zoo(file.tables, path.parent)]


def _read_zoo(zoo: Mapping[str, Any], folder: Path) -> Iterator[Model]:
    for key in zoo:
        if key not in TOP_KEYS:
            misplaced = f"the key {key!r} belongs under [defaults] or [models.NAME]"
            raise MistakeError(misplaced if key in settings.READERS else unknown("key", key, TOP_KEYS), key)
    at_the_top = {key: value for key, value in zoo.items() if key in settings.READERS}
    defaults = _within({"targets": DEFAULT_TARGETS}, at_the_top, (), folder)
    defaults = _within(defaults, zoo.get("defaults", {}), ("defaults",), folder)
    with under("models"):
        tables = expect(zoo.get("models", {}), dict, "tables such as [models.NAME]")
    if not tables:
        raise UsageError("there is no model; add a table [models.NAME] with a `source`")
    _check_count(len(tables))
    for name, table in tables.items():
        letters = _IN_WORDS.sub(" ", name)
        if not (letters.strip() and letters.isprintable() and len(name) <= limits.NAME_CHARACTERS):
            advice = f"use 1 to {limits.NAME_CHARACTERS} printable characters"
            raise MistakeError(f"{name[:100]!r} cannot be a model's name; {advice}", "models", name)
        chosen = _within(defaults, table, ("models", name), folder)
        with under("models", name):
            model = _model(name, chosen, folder)
        yield model


def _within(outer: Mapping[str, Any], table: object, keys: tuple[str, ...], folder: Path) -> dict[str, Any]:
    """The settings around a table, with its own. Those replace them, but for plugins, overrides and limits."""
    chosen = dict(outer)
    with under(*keys):
        entries = expect(table, dict, 'a table with keys such as source = "hf:org/name"')
        for key in (key for key in entries if key not in settings.READERS):
            if isinstance(entries[key], dict) and "source" in entries[key]:
                raise MistakeError('a name with a dot needs quotes: [models."a.b"]', key)
            raise MistakeError(unknown("key", key, settings.READERS), key)
    for key, written in entries.items():
        with under(*keys, key):
            value = settings.READERS[key](written)
            if key == "plugins":
                files = (*outer.get(key, ()), *custom.plugins(value, folder))
                value = tuple({file.name: file for file in files}.values())
            elif key == "custom":
                value = (*outer.get(key, ()), *custom.overrides(value, folder, of_one_model="models" in keys))
            chosen[key] = outer.get(key, {}) | value if key in _BY_STAGE else value
    return chosen


def _model(name: str, chosen: Mapping[str, Any], folder: Path) -> Model:
    if "source" not in chosen:
        raise UsageError('the key `source` is missing, as in source = "hf:org/name"')
    with at("", "source"):
        source = notation.parse_source(chosen["source"], folder)
    with at("", "examples"):
        examples = str(user_files.locate(chosen["examples"], folder)) if "examples" in chosen else None
    inputs, dynamic = chosen.get("inputs", ()), chosen.get("dynamic", ())
    architecture = chosen.get("architecture")
    source = dataclasses.replace(source, architecture=architecture, inputs=inputs, dynamic=dynamic, examples=examples)
    if inputs and examples:
        raise MistakeError("`examples` has the inputs' shapes too; leave out `inputs`", "inputs")
    if architecture and source.kind not in (Kind.HUB, Kind.CHECKPOINT):
        raise MistakeError("`architecture` is only for hf: sources", "architecture")
    if inputs and (misfit := source.misfit({spec.name: spec.shape for spec in inputs})):
        raise MistakeError(misfit, "dynamic")
    halves, tile = chosen.get("dtype", {}), chosen.get("tile")
    seconds, memory = (chosen.get(key, {}) for key in _BY_STAGE)
    own = chosen.get("plugins", ()), chosen.get("custom", ())
    return Model(name, source, chosen["targets"], chosen.get("tolerance"), halves, tile, seconds, memory, *own)
