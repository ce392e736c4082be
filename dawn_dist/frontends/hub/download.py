"""Fetches a repository's configuration and weights, and nothing else, all from one commit."""

import difflib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from dawn_dist.errors import StageError
from dawn_dist.frontends import formats

_CONFIG = "config.json"
_COMMIT = re.compile("[0-9a-f]{40}")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In the order in which `transformers` prefers them."""


@dataclass(frozen=True)
class HubSnapshot:
    folder: Path
    commit: str


def download(repository: str, revision: str | None, file: str | None = None) -> HubSnapshot:
    """A commit whose files are in the hub's cache needs no network. `file` is an ONNX model to fetch instead."""
    if file:
        if (path := _fetch(repository, file, revision)) is None:
            raise _failure(f"hf:{repository} has no file {file}")
        folder = path.parents[file.count("/")]
        for location in _external_data(path):
            _fetch(repository, str(PurePosixPath(file).parent / location), folder.name)
        return HubSnapshot(folder, folder.name)
    config = _fetch(repository, _CONFIG, revision)
    if config is None:
        raise _failure(f"hf:{repository} has no {_CONFIG}, so it is not a checkpoint of `transformers`")
    commit = config.parent.name
    cached = [name for name in _WEIGHTS if (config.parent / name).exists()]
    weights = next(filter(None, (_fetch(repository, name, commit) for name in cached or _WEIGHTS)), None)
    if weights is None:
        as_onnx = f"an ONNX file in it is named like hf:{repository}/onnx/model.onnx"
        raise _failure(f"hf:{repository} has no weights: neither {_WEIGHTS[0]} nor {_WEIGHTS[2]}; {as_onnx}")
    if weights.suffix == ".json":
        for shard in sorted(set(json.loads(weights.read_bytes())["weight_map"].values())):
            if _fetch(repository, shard, commit) is None:
                raise _failure(f"hf:{repository} lacks {shard}, which its {weights.name} names")
    return HubSnapshot(config.parent, commit)


def head(repository: str, revision: str | None, file: str | None = None) -> str:
    """The commit that the hub has at `revision` now. A download would settle for the last that it had heard of."""
    _check_names(repository, file, revision)
    if revision and _COMMIT.fullmatch(revision):
        return revision
    try:
        commit = get_hf_file_metadata(hf_hub_url(repository, file or _CONFIG, revision=revision)).commit_hash
    except RemoteEntryNotFoundError:
        raise _failure(f"hf:{repository} has no file {file or _CONFIG}") from None
    except Exception as error:
        cause = _refusal(revision, error) or f"the hub cannot be reached ({type(error).__name__})"
        raise _failure(f"cannot refresh hf:{repository}: {cause}") from error
    if not commit or not _COMMIT.fullmatch(commit):
        raise _failure(f"cannot refresh hf:{repository}: the hub's answer names no commit")
    return commit


def weights_size(repository: str, revision: str | None) -> int:
    """Downloads no weights. It is 0 if the hub does not say, and the import then reports why."""
    with suppress(Exception):
        _check_names(repository, revision)
        cached = {name: try_to_load_from_cache(repository, name, revision=revision) for name in _WEIGHTS}
        for name in [name for name, path in cached.items() if isinstance(path, str)] or _WEIGHTS:
            with suppress(RemoteEntryNotFoundError):
                if name.endswith(".json"):
                    index = cached[name] or hf_hub_download(repository, name, revision=revision)
                    return int(json.loads(Path(index).read_bytes())["metadata"]["total_size"])
                if isinstance(path := cached[name], str):
                    return Path(path).stat().st_size
                return get_hf_file_metadata(hf_hub_url(repository, name, revision=revision)).size or 0
    return 0


def _external_data(model: Path) -> list[PurePosixPath]:
    """The files in its folder that it names. Whatever is wrong with it or with them, its front end will say."""
    import onnx

    from dawn_dist.frontends.onnx import files

    with suppress(Exception):
        tensors = files.tensors(onnx.load_model_from_string(model.read_bytes()))
        named = {PurePosixPath(e.value) for tensor in tensors for e in tensor.external_data if e.key == "location"}
        return sorted(path for path in named if path.name and formats.stays_inside(str(path)))
    return []


def _check_names(repository: str, *names: str | None) -> None:
    """A revision and a file's name both become paths in the hub's cache."""
    for name in filter(None, names):
        if not formats.stays_inside(name):
            raise _failure(f"hf:{repository}: {name!r} leads outside the repository")


def _fetch(repository: str, name: str, revision: str | None) -> Path | None:
    _check_names(repository, name, revision)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except RevisionNotFoundError:
        raise _failure(f"hf:{repository} has no branch, tag or commit {revision!r}") from None
    except GatedRepoError:
        raise _failure(f"hf:{repository} is gated; ask for access on the hub, and set HF_TOKEN") from None
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        cause = _refusal(revision, error) or f"{name} is not in the cache, and the hub cannot be reached"
        raise _failure(f"cannot download hf:{repository}: {cause}{_suggestion(repository)}") from error


def _refusal(revision: str | None, error: Exception) -> str | None:
    answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(answer, HfHubHTTPError) and answer.response.status_code in (401, 403, 404):
        return f"the hub has no such model{' or revision' if revision else ''}, or it is private and needs HF_TOKEN"
    return None


def _suggestion(repository: str) -> str:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots")
    cached = {folder.parent.name.removeprefix("models--").replace("--", "/") for folder in folders}
    nearest = difflib.get_close_matches(repository, sorted(cached - {repository}), n=1, cutoff=0.8)
    return f"; did you mean 'hf:{nearest[0]}'?" if nearest else ""


def _failure(message: str) -> StageError:
    return StageError(message, step="download")
