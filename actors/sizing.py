"""How many replicas to ask for, and how large each one is."""

import os
from dataclasses import dataclass

import psutil
import ray
import torch
from ray._private.utils import get_num_cpus

from sweeper.core.errors import InputError
from sweeper.engines.torch_engine import BATCH_TOKENS
from sweeper.model.hardware import (
    ASSUMED_CARD_GIB,
    GIB,
    choose_engine,
    vllm_is_installed,
)
from sweeper.model.loading import local_card_bytes, wants_cuda
from sweeper.planning.setting import Setting


@dataclass(frozen=True)
class Size:
    replicas: int
    cpus: int
    gpus: int
    """What Ray reserves for a replica."""
    group: int
    """What the model is split over. It differs from `gpus` on the CPU."""


def local_size(setting: Setting) -> Size:
    job, footprint = setting.job, setting.footprint
    cores = get_num_cpus()  # it knows a container's quota
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    card = local_card_bytes() if wants_cuda(job.device) and job.gpus != 0 else None
    cards = torch.cuda.device_count()
    most = cards // (job.replicas or 1)
    choice = choose_engine(footprint, setting.engine, job.gpus, card, vllm_is_installed(), most)
    if card is not None:
        replicas = job.replicas or max(1, cards // choice.group)
        if replicas * choice.group > cards:
            raise InputError(
                f"{replicas} replica(s) of {choice.group} GPU(s) need more than the {cards} here."
            )
        cpus = job.runtime.cpus or max(1, min(3 + choice.group, cores // replicas))
        return Size(replicas, cpus, choice.group, choice.group)

    if job.gpus and (job.engine, job.device) == ("auto", "auto"):
        raise InputError(
            f"--gpus {job.gpus} asks for GPUs, but this run is on the CPU. "
            "With --engine torch, as many processes stand in for them."
        )
    memory = psutil.virtual_memory()
    if footprint.weights > memory.total:
        raise InputError(
            f"The model takes {footprint.weights / GIB:.0f} GiB in {setting.dtype}, and this "
            f"machine has {memory.total / GIB:.0f} GiB and no GPU in use. 'sweeper plan' says what it needs."
        )
    # One thread a replica is the most efficient, but each replica holds the weights again.
    ranks = choice.group if footprint.is_tensor_parallel(choice.group) else 1
    needed = ranks * footprint.per_card(choice.engine, ranks, BATCH_TOKENS["cpu"])
    by_cores = cores // (job.runtime.cpus or ranks * (1 if cores <= 8 else 4))
    fitting = 1 if choice.engine == "vllm" else max(1, min(by_cores, memory.available // needed))
    replicas = job.replicas or fitting
    return Size(replicas, job.runtime.cpus or max(1, cores // replicas), 0, choice.group)


def cluster_size(setting: Setting) -> Size:
    """The nodes may not exist yet, so each replica checks its own cards again."""
    job, resources = setting.job, ray.cluster_resources()
    on_gpus = job.device == "cuda" or (job.device == "auto" and bool(resources.get("GPU")))
    on_gpus = on_gpus if job.gpus is None else job.gpus > 0 and job.device != "cpu"
    card = (job.runtime.gpu_memory_gib or ASSUMED_CARD_GIB) * GIB if on_gpus else None
    # A group that is larger than it must be is asked for only if a node is known to hold it.
    most = int(max(node["Resources"].get("GPU", 0) for node in ray.nodes()))
    has_vllm = job.engine == "vllm" or vllm_is_installed()
    group = choose_engine(setting.footprint, setting.engine, job.gpus, card, has_vllm, most).group
    cpus = job.runtime.cpus or 1
    fitting = resources.get("GPU", 0) // group if on_gpus else resources.get("CPU", 0) // cpus
    return Size(job.replicas or max(1, int(fitting)), cpus, group if on_gpus else 0, group)
