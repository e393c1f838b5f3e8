"""Choosing an engine, a dtype and the size of a pool, for machines that are not here."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from actors import resources
from sweeper import InputError, Job
from sweeper.model import cuda
from sweeper.model.hardware import GIB, Footprint, choose_engine
from sweeper.model.pretrained import ModelFacts
from sweeper.model.source import ModelSource
from tests.support.helpers import replica_spec
from tests.support.shapes import PANEL


def _old_driver():
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")


@pytest.mark.parametrize(
    ("built", "has_driver", "visible", "capability", "cause"),
    [
        (None, True, "0", None, "built without CUDA"),
        ("13.0", False, "0", None, "container runtime"),
        ("13.0", True, "", None, "hides every GPU"),
        ("13.0", True, "0", None, "driver on your system is too old"),
        ("13.0", True, "0", (7, 0), "no kernels for the V100"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_its_cause(
    monkeypatch, tmp_path, warnings, built, has_driver, visible, capability, cause
):
    monkeypatch.setattr(torch.version, "cuda", built)
    monkeypatch.setattr(cuda, "_DRIVER", tmp_path if has_driver else tmp_path / "absent")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "init", _old_driver)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    with pytest.raises(InputError, match=cause):
        cuda.wants_cuda("cuda")
    assert not cuda.wants_cuda("auto")
    assert [cause in line for line in warnings()] == ([True] if has_driver and visible else [])


@pytest.mark.parametrize(
    ("model", "wanted", "group", "card", "installed", "outcome"),
    [
        ("huggyllama/llama-7b", "auto", None, 80, True, ("vllm", 1)),
        ("huggyllama/llama-7b", "auto", None, 80, False, ("torch", 1)),
        ("huggyllama/llama-7b", "auto", None, 24, True, ("torch", 1)),
        ("tiiuae/falcon-7b", "auto", 2, 80, True, ("torch", 2)),
        ("tiiuae/falcon-40b", "auto", None, 80, True, ("vllm", 2)),
        ("tiiuae/falcon-40b", "auto", None, 80, False, ("torch", 2)),
        ("tiiuae/falcon-40b", "torch", None, 44, True, ("torch", 4)),
        ("tiiuae/falcon-40b", "vllm", None, 80, True, ("vllm", 2)),
        (
            "tiiuae/falcon-7b",
            "vllm",
            2,
            80,
            True,
            "does not divide its 71 heads.*--gpus 1 would work",
        ),
        ("tiiuae/falcon-7b", "vllm", 1, 24, True, ("vllm", 1)),
        ("tiiuae/falcon-40b", "torch", 1, 80, True, "a card has 80. --gpus 2 would work"),
        ("huggyllama/llama-7b", "vllm", 1, 80, False, r'pip install ".\[vllm\]"'),
    ],
)
def test_the_engine_is_chosen_by_what_is_installed_and_fits(
    model, wanted, group, card, installed, outcome
):
    arguments = (Footprint(PANEL[model], "bfloat16"), wanted, group, card * GIB, installed)
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            choose_engine(*arguments)
    else:
        choice = choose_engine(*arguments)
        assert (choice.engine, choice.group) == outcome


def test_a_model_that_vllm_would_copy_goes_to_torch():
    footprint = Footprint(replace(PANEL["tiiuae/falcon-7b"], shares_with_vllm=False), "bfloat16")
    assert choose_engine(footprint, "auto", 1, 80 * GIB, True).engine == "torch"
    with pytest.raises(InputError, match="--engine torch --gpus 1 would work"):
        choose_engine(footprint, "vllm", 1, 24 * GIB, True)


def test_auto_leaves_float32_to_torch():
    footprint = Footprint(PANEL["huggyllama/llama-7b"], "float32")
    assert choose_engine(footprint, "auto", None, 140 * GIB, has_vllm=True).engine == "torch"


def test_the_automatic_dtype_depends_on_the_model_alone():
    large = PANEL["tiiuae/falcon-7b"]
    assert large.parameters == 6_921_720_704
    for sized, dtype in ((large, "bfloat16"), (replace(large, parameters=10**8), "float32")):
        assert ModelFacts(ModelSource("m"), "", sized).dtype("auto") == dtype


@pytest.fixture
def size(monkeypatch):
    """On a machine of 64 cores and 512 GiB."""
    monkeypatch.setattr(resources, "get_num_cpus", lambda: 64)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resources, "get_system_memory", lambda: 512 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500 * GIB))

    def sized(choose=resources.size_local_pool, **slurm):
        for name, value in slurm.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        footprint = Footprint(PANEL["huggyllama/llama-7b"], "bfloat16")
        job = Job(device="cpu")
        pool = choose(replica_spec(job, footprint, "torch"))
        return pool.replicas, pool.cpus

    return sized


def test_sizing_keeps_to_the_allocation(size):
    assert size() == (16, 4)
    assert size(CPUS_ON_NODE=6) == (6, 1)
    assert size(MEM_PER_CPU=7000) == (2, 3)
    with pytest.raises(InputError, match="offers 8 GiB"):
        size(MEM_PER_NODE=8192)


def test_replicas_on_a_clusters_cores_keep_to_each_nodes_memory(size, monkeypatch):
    node = {"Alive": True, "Resources": {"CPU": 8, "memory": 40 * GIB}}
    monkeypatch.setattr(resources.ray, "nodes", lambda: [node] * 3)
    monkeypatch.setattr(resources.ray, "cluster_resources", dict)
    assert size(resources.size_cluster_pool) == (6, 4)


def test_several_nodes_are_sized_by_their_real_cards_and_idle_ones_are_named(monkeypatch, caplog):
    node = {"Alive": True, "Resources": {"CPU": 8, "GPU": 4}}
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    monkeypatch.setattr(resources.ray, "nodes", lambda: [node] * 2)
    monkeypatch.setattr(resources.ray, "cluster_resources", lambda: {"GPU": 8.0})
    monkeypatch.setattr(resources, "local_card_bytes", lambda: 15 * GIB)
    monkeypatch.setattr(logging.getLogger("actors"), "propagate", True)
    footprint = Footprint(PANEL["huggyllama/llama-7b"], "bfloat16")
    pool = resources.size_cluster_pool(replica_spec(Job(replicas=2), footprint, "torch"))
    assert pool.gpus == 2
    assert "allocated 8 GPUs, and this run's replicas use 4" in caplog.text
