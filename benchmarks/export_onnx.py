"""Exports a source to ONNX for the benchmarks, once for each way of spelling attention that the model has.

python benchmarks/export_onnx.py SOURCE_OPTIONS_AS_JSON FOLDER
"""

import json
import sys
from pathlib import Path

import torch

from dawn_dist.frontends import registry
from dawn_dist.frontends.pytorch.calls import ModuleCall, tensors_in
from dawn_dist.frontends.pytorch.loading import load
from dawn_dist.frontends.sources import Source


class Flat(torch.nn.Module):
    """Takes and gives tensors in the order that Dawn's program does."""

    def __init__(self, call: ModuleCall) -> None:
        super().__init__()
        self.module, self.call = call.module, call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        call = self.call.with_tensors(tensors)
        return tensors_in(self.module(*call.args, **call.kwargs))


def flat(options: str) -> Flat:
    source, _ = registry.fetch(Source.from_options(json.loads(options)))
    return Flat(load(source)).eval()


def main(options: str, folder: Path) -> None:
    module = flat(options)
    call = module.call
    folder.mkdir(exist_ok=True)

    def export(name: str) -> None:
        with torch.no_grad():
            path = folder / f"{name}.onnx"
            torch.onnx.export(module, call.tensors, path, input_names=call.names, verbose=False)

    if getattr(call.module, "_supports_sdpa", False):
        for attention in ("sdpa", "eager"):
            call.module.set_attn_implementation(attention)
            export(attention)
    else:
        export("plain")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
