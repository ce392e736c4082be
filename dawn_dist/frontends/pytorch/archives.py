"""A `.pt2` archive of `torch.export`. Loading one can unpickle anything, so it is code."""

import zipfile

import torch

from dawn_dist.errors import StageError
from dawn_dist.frontends import examples
from dawn_dist.frontends.blame import blamed
from dawn_dist.frontends.imported import Imported, Put
from dawn_dist.frontends.pytorch import importer, values
from dawn_dist.frontends.sources import Source


def import_source(source: Source, put: Put) -> Imported:
    if source.dynamic:
        raise StageError("a .pt2 archive has its dynamic sizes already; give dynamic_shapes to torch.export instead")
    try:
        with zipfile.ZipFile(source.location) as archive:
            names = archive.namelist()
    except zipfile.BadZipFile:
        raise StageError(f"{source} starts as a zip archive, but it is cut short or damaged", step="load") from None
    if not any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        found = (
            "what torch.save writes" if any(n.endswith("data.pkl") for n in names) else f"a zip archive of {names[:3]}"
        )
        raise StageError(f"{source} should be an archive of torch.export.save, but it is {found}", step="load")
    with blamed(f"loading {source}", "load"):
        program = torch.export.load(source.location)
    names = list(map(str, program.graph_signature.user_inputs))
    given = examples.by_name(examples.read(source), names) or values.generate(source.inputs, program.graph_module)
    return importer.import_live(program, given or None, None, put)
