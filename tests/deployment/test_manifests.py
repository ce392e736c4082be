"""The files for KubeRay and `ray up`, against their schemas, Ray's own autoscaler and Dawn."""

import re
import shlex
import tomllib
from unittest import mock

import botocore.exceptions
import botocore.session
import botocore.validate
import kubernetes_validate
import pytest
import yaml
from packaging.specifiers import SpecifierSet
from ray._common.usage import usage_lib
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LabelSelectorOperator
from ray.util.accelerators import accelerators

from dawn_dist.targets.cpu.chips import CHIPS
from tests.deployment.commands import CLUSTER, ROOT, check_dawn, check_ray

RAYCLUSTER, NIGHTLY, LAUNCHER = "kuberay/raycluster.yaml", "kuberay/nightly.yaml", "launcher.yaml"
KUBERNETES = "1.33"
ACCELERATOR = "ray.io/accelerator-type"
PINNED = dict(re.findall(r"^([\w-]+)==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE))


def load(name, right="", wrong=""):
    text = (CLUSTER / name).read_text()
    assert right in text
    return yaml.safe_load(text.replace(right, wrong))


def groups(cluster):
    return [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]


def submitter(nightly):
    return nightly["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]


def autoscaling(name, document):
    """What the autoscaler makes of the file. It checks that against ray-schema.json."""
    settings = _derive_autoscaling_config_from_ray_cr(document) if name == RAYCLUSTER else document
    return AutoscalingConfig(settings, skip_content_hash=True)


def check_raycluster(cluster):
    assert (cluster["apiVersion"], cluster["kind"]) == ("ray.io/v1", "RayCluster")
    autoscaling(RAYCLUSTER, cluster)
    for group in groups(cluster):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": cluster["metadata"], **group["template"]}
        kubernetes_validate.validate(pod, KUBERNETES, strict=True)
        # KubeRay takes only strings here.
        check_ray(["ray", "start", *("--" + name + "=" + value for name, value in group["rayStartParams"].items())])


def check_nightly(nightly):
    kubernetes_validate.validate(nightly, KUBERNETES, strict=True)
    check_ray(submitter(nightly)["command"] + submitter(nightly)["args"])


def check_launcher(launcher):
    autoscaling(LAUNCHER, launcher)
    for line in launcher["head_start_ray_commands"] + launcher["worker_start_ray_commands"]:
        check_ray(shlex.split(line))
    # Ray's schema lets anything into `node_config`, and hands it to EC2.
    request = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for kind in launcher["available_node_types"].values():
        botocore.validate.validate_parameters(kind["node_config"] | {"MinCount": 1, "MaxCount": 1}, request)
        assert kind["node_config"]["InstanceType"] in request.members["InstanceType"].enum, "no such instance type"


CHECKS = {RAYCLUSTER: check_raycluster, NIGHTLY: check_nightly, LAUNCHER: check_launcher}


@pytest.mark.parametrize(
    ("name", "right", "wrong", "complaint"),
    [
        (RAYCLUSTER, "nodeSelector", "nodeSelectors", "nodeSelectors"),
        (RAYCLUSTER, "maxReplicas", "maxReplica", "maxReplicas"),
        (RAYCLUSTER, "type: H100", "type: H100 SXM", "H100 SXM"),
        (RAYCLUSTER, "num-cpus", "num-cpu", "num-cpu"),
        (NIGHTLY, "backoffLimit: 0", "backoffLimit: never", "never"),
        (NIGHTLY, "secretKeyRef", "secretRef", "secretRef"),
        (NIGHTLY, "--address", "--adress", "adress"),
        (LAUNCHER, "min_workers", "min_worker", "min_worker"),
        (LAUNCHER, "IamInstanceProfile", "InstanceProfile", "InstanceProfile"),
        (LAUNCHER, "p5.4xlarge", "p5.3xlarge", "no such instance type"),
    ],
)
def test_a_planted_mistake_is_found(name, right, wrong, complaint):
    mistaken = load(name, right, wrong)
    with pytest.raises(Exception, match=complaint):
        CHECKS[name](mistaken)


@pytest.mark.parametrize("name", CHECKS)
def test_a_file_is_valid_and_holds_no_credential(name):
    CHECKS[name](load(name))
    assert literal_credentials(load(name)) == []


def literal_credentials(value):
    """Settings, in Kubernetes' form or a shell's, that give a value to a variable with a credential's name."""
    match value:
        case {"name": name, "value": _}:
            return literal_credentials(f"{name}=")
        case dict():
            return literal_credentials(list(value.values()))
        case list():
            return [found for item in value for found in literal_credentials(item)]
    return re.findall(r"(\w*(?:TOKEN|SECRET|KEY|PASSWORD)\w*)=", str(value))


def test_a_planted_credential_is_found():
    assert literal_credentials(load(NIGHTLY, "RAY_AUTH_MODE", "HF_TOKEN")) == ["HF_TOKEN"]
    assert literal_credentials(load(LAUNCHER, "AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID")) == ["AWS_ACCESS_KEY_ID"]


def brought_up(name, document, resources, key, values):
    """The groups from which Ray's autoscaler starts a node, in a cluster with no worker, for a task that waits."""
    kinds = autoscaling(name, document).get_node_type_configs()
    for kind in kinds.values():
        kind.min_worker_nodes = 0
    selector = [(key, LabelSelectorOperator.LABEL_OPERATOR_IN, values)]
    tasks = ResourceRequestUtil.group_by_count([ResourceRequestUtil.make(resources, label_selectors=[selector])])
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(True, node_type_configs=kinds, resource_requests=tasks)
    )
    return [launch.instance_type for launch in reply.to_launch]


@pytest.mark.parametrize(
    ("name", "resources", "key", "values", "expected"),
    [
        (RAYCLUSTER, {"GPU": 1}, ACCELERATOR, [accelerators.NVIDIA_H100, accelerators.NVIDIA_H200], ["h100"]),
        (RAYCLUSTER, {"GPU": 1}, ACCELERATOR, [accelerators.NVIDIA_A100], ["a100"]),
        (RAYCLUSTER, {"GPU": 1}, ACCELERATOR, [accelerators.AMD_INSTINCT_MI250], ["mi250"]),
        (RAYCLUSTER, {"GPU": 1}, ACCELERATOR, [accelerators.AMD_INSTINCT_MI300x], []),
        (RAYCLUSTER, {"CPU": 1}, "dawn/cpu", ["x86-64-v4"], ["cpu"]),
        (LAUNCHER, {"GPU": 1}, ACCELERATOR, [accelerators.NVIDIA_H100], ["h100"]),
        (LAUNCHER, {"CPU": 1}, "dawn/cpu", ["x86-64-v4"], ["cpu"]),
    ],
)
def test_a_waiting_task_brings_up_its_group_from_zero(name, resources, key, values, expected):
    assert brought_up(name, load(name), resources, key, values) == expected


@pytest.mark.parametrize("name", [RAYCLUSTER, LAUNCHER])
def test_the_head_takes_no_tasks_and_a_cpu_label_names_a_target(name):
    config = autoscaling(name, load(name))
    kinds = config.get_node_type_configs()
    assert kinds[config.get_head_node_type()].resources["CPU"] == 0
    assert kinds["cpu"].labels["dawn/cpu"] in CHIPS


def test_the_nightly_job_has_the_clusters_address_token_and_zoo():
    cluster, nightly = load(RAYCLUSTER), load(NIGHTLY)
    container, head = submitter(nightly), groups(cluster)[0]["template"]["spec"]["containers"][0]
    assert nightly["metadata"]["namespace"] == cluster["metadata"]["namespace"]
    submitted = check_ray(container["command"] + container["args"])
    assert submitted["address"] == f"http://{cluster['metadata']['name']}-head-svc:8265"
    assert submitted["entrypoint"][2].startswith(head["volumeMounts"][0]["mountPath"] + "/")
    token = next(variable for variable in container["env"] if variable["name"] == "RAY_AUTH_TOKEN")
    assert cluster["spec"]["authOptions"] == {"mode": "token", "secretName": token["valueFrom"]["secretKeyRef"]["name"]}


def test_dawn_takes_the_nightly_jobs_arguments():
    assert check_dawn(submitter(load(NIGHTLY))["args"])["name"] == "nightly"


def test_every_node_has_one_image_and_the_stores_credentials():
    containers = [group["template"]["spec"]["containers"][0] for group in groups(load(RAYCLUSTER))]
    assert all(container["envFrom"] == [{"secretRef": {"name": "dawn-store"}}] for container in containers)
    images = {each["image"] for each in [*containers, submitter(load(NIGHTLY)), load(LAUNCHER)["docker"]]}
    assert len(images) == 1
    assert load(RAYCLUSTER)["spec"]["rayVersion"] == PINNED["ray"]


def test_the_image_installs_what_dawn_is_tested_with():
    dockerfile = (CLUSTER / "Dockerfile").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    python = re.search(r"^FROM python:(\d+\.\d+)", dockerfile, re.MULTILINE)[1]
    assert python in SpecifierSet(project["requires-python"])
    assert "PIP_CONSTRAINT=/opt/dawn/constraints.txt" in dockerfile
    extras = set(re.search(r"/opt/dawn\[(.+?)\]", dockerfile)[1].split(","))
    assert {"hf", "s3", "cuda", "rocm", "cuda-run", "rocm-run"} <= extras <= set(project["optional-dependencies"])
    copied = {source for line in re.findall(r"^COPY (.+)", dockerfile, re.MULTILINE) for source in line.split()[:-1]}
    assert {"constraints.txt", "pyproject.toml", project["readme"], "dawn_dist"} <= copied
    assert all((ROOT / source).exists() for source in copied)


def test_a_head_from_the_image_asks_no_metadata_address(tmp_path):
    text, name = re.search(r"^RUN echo '(.*)' >(\S+)$", (CLUSTER / "Dockerfile").read_text(), re.MULTILINE).groups()
    looked_for = str(tmp_path / "ray_bootstrap_config.yaml")
    with mock.patch.object(usage_lib, "get_cloud_from_metadata_requests", return_value="") as ask:
        usage_lib.get_cluster_config_to_report(looked_for)
        assert ask.call_count == 1
        (tmp_path / name).write_text(text)
        usage_lib.get_cluster_config_to_report(looked_for)
        assert ask.call_count == 1
