"""Where a node came from, as far as its exporter says."""

import re

from onnx import NodeProto

from dawn_dist.frontends.blame import source_line
from dawn_dist.frontends.onnx.graphs import NodeOrigin


def of(node: NodeProto, call: NodeOrigin | None) -> NodeOrigin:
    """`call` is the node whose function this one is in."""
    name = node.name or next(filter(None, node.output), node.op_type)
    stated = {entry.key.removeprefix("pkg.torch.onnx."): entry.value for entry in node.metadata_props}
    # The last of PyTorch's scopes is the op itself. Other exporters write a path as the node's name.
    scopes = re.findall(r"'([^']*)'", stated.get("name_scopes", ""))[:-1]
    scope = scopes[-1] if scopes else node.name.rpartition("/")[0].strip("/").replace("/", ".")
    source = source_line(stated.get("stack_trace", ""), lambda file: bool(re.search("(^|site-packages/)torch/", file)))
    if call is None:
        return NodeOrigin(name, scope, source)
    return NodeOrigin(f"{call.name}/{name}", scope or call.scope, source or call.source)
