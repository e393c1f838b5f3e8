"""cluster.yaml, the image and KubeRay's example, against Ray's own code and with no cloud."""

import re
import subprocess
import tomllib
from collections import Counter

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LabelSelectorOperator
from ruamel.yaml import YAML

from actors import autoscaler, logs, resources
from actors.cluster import IN_OUR_IMAGE, check_outlives_job
from jobs.options import list_shipped_jobs, list_shipped_studies
from sweeper import InputError
from sweeper.config.job_file import load_job
from sweeper.config.study import load_study
from sweeper.model.hardware import GIB, Footprint, choose_engine
from tests.support.helpers import ROOT, replica_spec
from tests.support.shapes import PANEL

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
PINS = dict(line.split("==") for line in (ROOT / "deploy/requirements.txt").read_text().split())
JOBS = [
    *map(load_job, list_shipped_jobs().values()),
    *(variant.job for path in list_shipped_studies().values() for variant in load_study(path, {})),
]


def read(name):
    return YAML(typ="safe").load((ROOT / name).read_text())


def launched(size, selector):
    """What Ray's scheduler launches for these replicas, from nothing."""
    config = AutoscalingConfig(read("cluster.yaml"), skip_content_hash=True)
    excluded = [
        (key, LabelSelectorOperator.LABEL_OPERATOR_NOT_IN, re.findall(r"\d+", value))
        for key, value in selector.items()
    ]
    bundle = ResourceRequestUtil.make({"CPU": size.cpus, "GPU": size.gpus}, None, [excluded])
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            name: node_type
            for name, node_type in config.get_node_type_configs().items()
            if name != "head"
        },
        max_num_nodes=config.get_max_num_nodes(),
        resource_requests=ResourceRequestUtil.group_by_count([bundle] * size.replicas),
    )
    counts = Counter()
    for launch in ResourceDemandScheduler().schedule(request).to_launch:
        counts[launch.instance_type] += launch.count
    return counts


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.model)
def test_each_shipped_job_gets_its_node_type(job, monkeypatch):
    monkeypatch.setattr(resources.ray, "cluster_resources", dict)
    monkeypatch.setattr(resources.ray, "nodes", list)
    monkeypatch.setattr(resources, "vllm_is_installed", lambda: True)
    footprint = Footprint(PANEL.get(job.model, PANEL["huggyllama/llama-7b"]), "bfloat16")
    size = resources.size_cluster_pool(replica_spec(job, footprint, job.engine))
    kind, gpus = ("gpu-40b", 4) if "40b" in job.model else ("gpu-7b", 1)
    kind, gpus = (kind, gpus) if job.model in PANEL else ("cpu", 0)
    assert size.gpus == gpus
    if job.model in PANEL:
        card = job.runtime.gpu_memory_gib * GIB
        assert choose_engine(footprint, job.engine, gpus, card, has_vllm=True).engine == "vllm"
    assert gpus <= 1 or footprint.is_tensor_parallel(gpus)
    assert launched(size, autoscaler.make_selector(size.gpus)) == {kind: job.replicas or 1}


def test_without_its_selector_a_small_replica_would_launch_the_large_nodes():
    assert "gpu-40b" in launched(resources.PoolSize(replicas=8, cpus=1, gpus=1, group=1), {})


def test_the_cluster_file_passes_rays_own_schema_and_installs_nothing():
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(config := prepare_config(read("cluster.yaml")))
    assert not config["head_setup_commands"] + config["worker_setup_commands"]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert config["auth_mode"] == "token"
    for command in config["initialization_commands"]:
        subprocess.run(["bash", "-n", "-c", command], check=True)
    for name, node in config["available_node_types"].items():
        if name != config["head_node_type"]:
            assert node["min_workers"] == 0
            assert node["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
            assert "poweroff" in node["node_config"]["UserData"]


def test_the_images_pins_meet_the_projects_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for need in map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["vllm"]
    ):
        assert PINS[need.name.replace(".", "-")] in need.specifier
    assert f"ray=={PINS['ray']}\n" in (ROOT / "constraints.txt").read_text()
    assert f"FROM rayproject/ray:{PINS['ray']}-" in DOCKERFILE


def test_the_images_transformers_puts_falcon_on_the_packed_path():
    # Falcon has used ALL_ATTENTION_FUNCTIONS since 5.25.0, and vLLM has allowed that since 0.35.0.
    assert Version(PINS["transformers"]) >= Version("5.25.0")
    assert Version(PINS["vllm"]) >= Version("0.35.0")


def test_the_images_pins_were_resolved_from_its_present_list():
    for line in (ROOT / "deploy/requirements.in").read_text().splitlines():
        if wanted := line.partition("#")[0].strip():
            assert PINS[(need := Requirement(wanted)).name] in need.specifier


def test_kuberay_has_the_same_image_and_the_cache_on_every_node():
    cluster = read("deploy/rayjob.yaml")["spec"]["rayClusterSpec"]
    assert cluster["rayVersion"] == PINS["ray"]
    assert cluster["headGroupSpec"]["template"]["spec"]["serviceAccountName"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"] == read("cluster.yaml")["docker"]["image"]
        assert f"HF_HOME={container['volumeMounts'][0]['mountPath']} " in DOCKERFILE


def test_kuberay_builds_one_cluster_and_takes_it_down():
    spec = read("deploy/rayjob.yaml")["spec"]
    assert (spec["backoffLimit"], spec["shutdownAfterJobFinishes"]) == (0, True)


def test_the_image_bounds_rays_logs():
    assert all(f" {name}=" in DOCKERFILE for name in logs.choose_limits())


def test_the_image_checks_only_modules_that_exist():
    (names,) = re.findall(r'python -c "import ([^"]*)"', DOCKERFILE)
    for name in names.split(", "):
        assert name in PINS or (ROOT / f"{name.replace('.', '/')}.py").exists()


def test_a_run_folder_that_would_go_with_the_container_is_refused(monkeypatch):
    assert f"{IN_OUR_IMAGE}=1" in DOCKERFILE
    monkeypatch.setenv(IN_OUR_IMAGE, "1")
    monkeypatch.setattr("os.path.ismount", lambda path: str(path) in ("/", "/models"))
    check_outlives_job("/models/runs/a")
    with pytest.raises(InputError, match="inside the container"):
        check_outlives_job("/home/ray/runs/a")
