"""Starts one Ray node on loopback, and exits once the node has joined: `ray_node.py ADDRESS FOLDER SPEC`."""

import sys

from ray._private.label_utils import validate_node_label_syntax
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.ray_constants import OBJECT_STORE_MINIMUM_MEMORY_BYTES

from dawn_dist.scheduler.cluster.quiet_ray import without_api_server
from node_spec import NodeSpec


def start(address: str, folder: str, spec: NodeSpec) -> None:
    host, _, port = address.partition(":")
    head = spec.name == "head"
    labels = spec.labels | {"dawn/name": spec.name}
    validate_node_label_syntax(labels)
    parameters = RayParams(
        node_ip_address=host,
        node_name=spec.name,
        gcs_server_port=int(port) if head else None,
        gcs_address=None if head else address,
        num_cpus=spec.cpus,
        num_gpus=spec.gpus,
        memory=spec.memory,
        labels=labels,
        object_store_memory=OBJECT_STORE_MINIMUM_MEMORY_BYTES,
        # A folder for each node, so that each must fetch a job's code for itself.
        temp_dir=folder,
        # Any free port, since all nodes share one address.
        min_worker_port=0,
        max_worker_port=0,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
    )
    with without_api_server():
        Node(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)


if __name__ == "__main__":
    start(sys.argv[1], sys.argv[2], NodeSpec.parse(sys.argv[3]))
