"""The values that a shell offers for an argument."""

import re
from contextlib import suppress
from itertools import islice

import typer

from dawn_dist.errors import DawnError

_RUNS = 10
_NEEDS_NO_QUOTES = re.compile(r"[\w./-]+")


def stages() -> list[str]:
    from dawn_dist.stages.pipeline import PIPELINE

    return [stage.name for stage in PIPELINE]


def targets() -> list[str]:
    from dawn_dist.targets import registry

    return registry.names()


def models(context: typer.Context) -> list[str]:
    """Those of the latest runs. A key press must not wait for a network, so only a folder is read."""
    from dawn_dist.artifacts.store import Store

    url = context.params.get("store")
    if url and "://" not in url:
        with suppress(DawnError):
            requests = islice(Store.open(url).runs.requests(), _RUNS)
            names = {model.name for request in requests for model in request.models}
            return sorted(filter(_NEEDS_NO_QUOTES.fullmatch, names))
    return []
