"""A checkpoint's folder becomes a module of `transformers`. None of the checkpoint's code is run."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dawn_dist.errors import StageError, first_few, unknown
from dawn_dist.frontends import formats
from dawn_dist.frontends.sources import Input
from dawn_dist.plan.model import DType

_TOKENS = 128
_PIXELS = 224
_SAMPLES, _FRAMES = 16_000, 100
"""A second of sound."""
_TRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
"""These heads exist to train the encoder below them, and it is the encoder that gets deployed."""
_MODEL_CODE = ("AutoConfig", "AutoModel")
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
_SCALE = re.compile(
    r"(?P<layer>.+?)\.(\w*weight\.)?(\w*(scale|zero_point|zeros|quantizer|absmax|quant_)\w*|SCB|qweight|g_idx)(\.\w+)*"
)
"""How quantisers name what they keep beside a layer's weight."""
_PLAIN_OUTPUTS = {"use_cache": False, "output_attentions": False, "output_hidden_states": False, "return_dict": True}


def load_checkpoint(folder: Path, architecture: str | None, dtype: DType) -> tuple[torch.nn.Module, list[str]]:
    """In evaluation mode. Also gives the weights that the checkpoint did not fill."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _read_config(folder, architecture)
    _check_shards(folder, getattr(config, "transformers_weights", None))
    for weights in list(folder.glob("model*.safetensors")) or folder.glob("pytorch_model*.bin"):
        formats.check(weights)
    if (folder / "hf_quant_config.json").exists():
        raise _quantised("it has a hf_quant_config.json")
    kind = _choose_class(config, architecture)
    module, missing = _load(kind, folder, config, dtype)
    # Encoders that were trained without a pooler are given a random one by default.
    optional_pooler = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    if missing and optional_pooler and all(name.startswith("pooler.") for name in missing):
        module, missing = _load(kind, folder, config, dtype, add_pooling_layer=False)
    return module.eval(), missing


def refuse_random_weights(module: torch.nn.Module, missing: list[str], inputs: Mapping[str, object]) -> None:
    """A checkpoint may lack what only training uses, so a missing weight counts only if a call reads it."""
    if not missing:
        return
    with torch.no_grad(), _Reads() as reads:
        module(**inputs)
    weights = module.state_dict(keep_vars=True)
    if used := [name for name in missing if id(weights[name]) in reads.seen]:
        raise _failure(
            f"{type(module).__name__} would have random weights, since the checkpoint has nothing that fits "
            f"{first_few(used, 3)}; set `architecture` to the class that it was saved from"
        )


class _Reads(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[int] = set()

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.update(map(id, tree_leaves((args, kwargs))))
        return op(*args, **kwargs or {})


def infer_inputs(module: Any) -> tuple[Input, ...]:
    config, name = module.config, module.main_input_name
    accepted = inspect.signature(module.forward).parameters
    limits = (_positive(getattr(config, each, None)) for each in ("max_position_embeddings", "max_target_positions"))
    tokens = 1, min([_TOKENS, *filter(None, limits)])
    if name == "input_ids":
        inputs = [Input(each, DType.I64, tokens) for each in (name, "attention_mask") if each in accepted]
    elif shape := _signal_shape(config, name):
        inputs = [Input(name, DType.F32, (1, *shape))]
    else:
        raise _failure(
            f"inputs are inferred for text, image and speech models, and {type(module).__name__} takes {name}; "
            f'give its shape in a zoo file: inputs = {{ {name} = "1x...xf32" }}'
        )
    is_decoding = config.is_encoder_decoder and "decoder_input_ids" in accepted
    return (*inputs, *[Input("decoder_input_ids", DType.I64, tokens)] * is_decoding)


def _signal_shape(config: Any, name: str) -> tuple[int, ...] | None:
    """The shape of one image, one sound, or one sound's spectrogram."""

    def first(*settings: str) -> Any:
        parts = (config, *(getattr(config, part, None) for part in config.sub_configs))
        return next(filter(None, (getattr(part, setting, None) for part in parts for setting in settings)), None)

    bands = first("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    if name == "pixel_values":
        size = first("image_size") or _PIXELS
        return first("num_channels") or 3, *((size, size) if isinstance(size, int) else size)
    if name == "input_values":
        return (first("max_length") or _FRAMES, bands) if bands else (_SAMPLES,)
    if name != "input_features" or not bands:
        return None
    # An encoder with a position for every second frame takes exactly so many, with the bands first.
    is_fixed = first("num_mel_bins") and first("max_source_positions")
    return (bands, 2 * first("max_source_positions")) if is_fixed else (_FRAMES, bands)


def _positive(number: int | None) -> int | None:
    """Models without a limit on their length give -1 for it."""
    return number if number and number > 0 else None


def _check_shards(folder: Path, named: str | None) -> None:
    """A configuration may name the file of weights, and an index names its shards."""
    if named is not None and not formats.stays_inside(named):
        raise _failure(f"config.json names {named!r}, which is outside the checkpoint's folder")
    for index in {*folder.glob("*.index.json"), *([folder / named] if named and named.endswith(".json") else ())}:
        for shard in json.loads(index.read_bytes()).get("weight_map", {}).values():
            if not formats.stays_inside(shard):
                raise _failure(f"{index.name} names {shard!r}, which is outside the checkpoint's folder")


def _read_config(folder: Path, architecture: str | None) -> Any:
    written = json.loads((folder / "config.json").read_bytes())
    if "model_type" not in written:
        raise _failure("config.json has no model_type, so this is not a checkpoint of `transformers`")
    if written["model_type"] not in transformers.CONFIG_MAPPING:
        raise _failure(
            f"transformers {transformers.__version__} has no model type {written['model_type']!r}, and a "
            "checkpoint's own code is never run; load the model in a function, and name that as file.py:function"
        )
    own = [code for auto, code in (written.get("auto_map") or {}).items() if auto.startswith(_MODEL_CODE)]
    if own and not architecture:
        raise _failure(
            f"config.json names the checkpoint's own code ({own[0]}), which is never run and may differ from the "
            f"{written['model_type']!r} of transformers; load the model in a function, and name that as "
            "file.py:function, or set `architecture` to take the class of transformers"
        )
    for part in (written, *(value for value in written.values() if isinstance(value, dict))):
        if key := next(filter(part.get, _QUANTISATION_KEYS), None):
            raise _quantised(f"config.json has a {key}")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    ask_for_plain_outputs(config)
    return config


def ask_for_plain_outputs(config: Any) -> None:
    for name, value in _PLAIN_OUTPUTS.items():
        if getattr(config, name, value) != value:
            setattr(config, name, value)
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            ask_for_plain_outputs(part)


def _choose_class(config: Any, chosen: str | None) -> Any:
    saved = next(iter(config.architectures or ()), "AutoModel")
    name = chosen or ("AutoModel" if saved.endswith(_TRAINING_HEADS) else saved)
    kind = getattr(transformers, name, None)
    if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
        return kind
    if name.startswith("AutoModel") and kind is not None:
        if type(config) not in kind._model_mapping:
            raise _failure(f"{name} has no class for a checkpoint of the type {config.model_type!r}")
        found = kind._model_mapping[type(config)]
        return found[0] if isinstance(found, tuple) else found
    family = type(config).__name__.removesuffix("Config")
    known = [other for other in dir(transformers) if other.startswith((f"{family}For", f"{family}Model", "AutoModel"))]
    raise _failure(unknown("architecture", name, known) + ("" if chosen else " (set `architecture` in a zoo file)"))


def _load(kind: Any, folder: Path, config: Any, dtype: DType, **arguments: bool) -> tuple[torch.nn.Module, list[str]]:
    """Also gives the weights that the checkpoint did not fill."""
    module, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=getattr(torch, dtype.long_name),
        # Always named, since a configuration may ask for an implementation that is downloaded.
        attn_implementation="sdpa" if kind._supports_sdpa else "eager",
        local_files_only=True,
        weights_only=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **arguments,
    )
    if scales := _ignored_scales(module, report["unexpected_keys"]):
        raise _quantised(f"{type(module).__name__} would ignore {first_few(scales, 3)}")
    if integers := _integer_weights(module, folder):
        raise _quantised(f"it has integers for {first_few(integers, 3)}")
    unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    return module, sorted(name for name in unfilled if not name.endswith("num_batches_tracked"))


def _ignored_scales(module: Any, unexpected: Iterable[str]) -> list[str]:
    """Those beside a weight that is in use. A head or a tower that is left out may have scales of its own."""
    layers = {name.rpartition(".")[0] for name in _saved_names(module)}
    return sorted(name for name in unexpected if (found := _SCALE.fullmatch(name)) and found["layer"] in layers)


def _integer_weights(module: Any, folder: Path) -> list[str]:
    """They would be cast to floats as they are, wherever their scales are kept."""
    floats, found = _saved_names(module), list[str]()
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            found += (name for name in floats.intersection(file.keys()) if file.get_slice(name).get_dtype()[0] in "IU")
    return sorted(found)


def _saved_names(module: Any) -> set[str]:
    """What a checkpoint may call each floating-point parameter, with the base model's prefix and without."""
    prefix = f"{module.base_model_prefix}."
    names = [name for name, weight in module.named_parameters(remove_duplicate=False) if weight.is_floating_point()]
    return {spelling for name in names for spelling in (name, prefix + name, name.removeprefix(prefix))}


def _quantised(sign: str) -> StageError:
    return _failure(f"the checkpoint is quantised ({sign}); use one in float32, float16 or bfloat16")


def _failure(message: str) -> StageError:
    return StageError(message, step="load")
