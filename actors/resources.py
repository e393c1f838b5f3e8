"""What this machine or cluster offers, and how many replicas of what size to ask of it."""

import logging
import math
import os
from dataclasses import dataclass

import psutil
import ray
import torch
from ray._common.utils import get_system_memory
from ray._private.utils import get_num_cpus

from sweeper.core.errors import InputError
from sweeper.engines.torch_engine import BATCH_TOKENS
from sweeper.execution.executor import ReplicaSpec
from sweeper.model.cuda import local_card_bytes, wants_cuda
from sweeper.model.hardware import (
    ASSUMED_CARD_GIB,
    GIB,
    EngineChoice,
    choose_engine,
    vllm_is_installed,
)


@dataclass(frozen=True)
class PoolSize:
    """How many replicas there are, and how large each is."""

    replicas: int
    cpus: int
    gpus: int
    """What Ray reserves for a replica."""
    group: int
    """What the model is split over. It differs from `gpus` on the CPU."""


def size_local_pool(spec: ReplicaSpec) -> PoolSize:
    """Choose the replicas that fill this machine, or refuse a job that does not fit it."""
    footprint = spec.footprint
    cores = count_cores()
    card = local_card_bytes() if wants_cuda(spec.device) and spec.gpus != 0 else None
    cards = torch.cuda.device_count()
    most = cards // (spec.replicas or 1)
    choice = choose_engine(
        footprint, spec.loader.engine, spec.gpus, card, vllm_is_installed(), most
    )
    if card is not None:
        replicas = spec.replicas or max(1, cards // choice.group)
        if replicas * choice.group > cards:
            raise InputError(
                f"{replicas} replica(s) of {choice.group} GPU(s) need more than the {cards} here."
            )
        cpus = spec.runtime.cpus or max(1, min(3 + choice.group, cores // replicas))
        return PoolSize(replicas, cpus, choice.group, choice.group)

    if spec.gpus and (spec.requested_engine, spec.device) == ("auto", "auto"):
        raise InputError(
            f"--gpus {spec.gpus} asks for GPUs, but this run is on the CPU. "
            "With --engine torch, as many processes stand in for them."
        )
    if footprint.weights > (memory := measure_total_memory()):
        raise InputError(
            f"The model takes {footprint.weights / GIB:.0f} GiB in {footprint.dtype}, and this "
            f"machine offers {memory / GIB:.0f} GiB and no GPU in use. 'sweeper plan' says what it needs."
        )
    replicas = spec.replicas or _count_cpu_replicas(spec, choice, cores, measure_free_memory())
    return PoolSize(replicas, spec.runtime.cpus or max(1, cores // replicas), 0, choice.group)


def size_cluster_pool(spec: ReplicaSpec) -> PoolSize:
    """Choose the replicas to ask a cluster for."""
    # The nodes may not exist yet, so each replica checks its own cards again.
    resources = ray.cluster_resources()
    on_gpus = spec.device == "cuda" or (spec.device == "auto" and bool(resources.get("GPU")))
    on_gpus = on_gpus if spec.gpus is None else spec.gpus > 0 and spec.device != "cpu"
    card = _estimate_card_bytes(spec.runtime.gpu_memory_gib) if on_gpus else None
    # A group that is larger than it must be is asked for only if a node is known to hold it.
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    most = int(max((node.get("GPU", 0) for node in nodes), default=0))
    if card and not most:  # a cloud's node that holds 3 cards has 4
        most = 1 << (min(spec.footprint.groups("torch", card), default=1) - 1).bit_length()
    has_vllm = spec.requested_engine == "vllm" or vllm_is_installed()
    choice = choose_engine(spec.footprint, spec.loader.engine, spec.gpus, card, has_vllm, most)
    group, cpus = choice.group, spec.runtime.cpus or 1
    if on_gpus:
        fitting = sum(int(node.get("GPU", 0)) // group for node in nodes)
        warn_of_unused_gpus((spec.replicas or fitting) * group, resources.get("GPU", 0))
        return PoolSize(spec.replicas or max(1, fitting), cpus, group, group)
    sizes = [(int(node["CPU"]), int(node.get("memory", 0))) for node in nodes if node.get("CPU")]
    if sizes and not (spec.runtime.cpus or spec.replicas):
        # Ray places by cores, so a replica reserves those that go with its part of the memory.
        shares = [cores / _count_cpu_replicas(spec, choice, cores, room) for cores, room in sizes]
        cpus = min(math.ceil(max(shares)), *(cores for cores, _ in sizes))
    return PoolSize(
        spec.replicas or max(1, sum(cores // cpus for cores, _ in sizes)), cpus, 0, group
    )


def _estimate_card_bytes(stated_gib: float | None) -> float:
    """Estimate the memory of a cluster's cards."""
    # The nodes of a Slurm job are taken to be like the driver's.
    local = local_card_bytes() if count_slurm_nodes() > 1 else None
    return stated_gib * GIB if stated_gib else local or ASSUMED_CARD_GIB * GIB


def _count_cpu_replicas(spec: ReplicaSpec, choice: EngineChoice, cores: int, memory: int) -> int:
    """Count the replicas that fit into these cores and this memory."""
    # One thread a replica is the most efficient, but each replica holds the weights again.
    footprint = spec.footprint
    ranks = choice.group if footprint.is_tensor_parallel(choice.group) else 1
    needed = ranks * footprint.per_card(choice.engine, ranks, BATCH_TOKENS["cpu"])
    by_cores = cores // (spec.runtime.cpus or ranks * (1 if cores <= 8 else 4))
    return 1 if choice.engine == "vllm" else max(1, min(by_cores, memory // needed))


log = logging.getLogger(__name__)

_MIB = 1 << 20


def count_cores() -> int:
    limits = [
        get_num_cpus(),
        _read_slurm_number("CPUS_PER_TASK") or _read_slurm_number("CPUS_ON_NODE"),
    ]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return int(min(filter(None, limits)))


def measure_total_memory() -> int:
    granted = _read_slurm_number("MEM_PER_NODE") or _read_slurm_number("MEM_PER_CPU") * (
        _read_slurm_number("CPUS_ON_NODE") or count_cores()
    )
    return int(min(filter(None, [get_system_memory(), granted * _MIB])))


def measure_free_memory() -> int:
    ours = measure_total_memory() - psutil.Process().memory_info().rss
    return int(max(0, min(psutil.virtual_memory().available, ours)))


def count_slurm_nodes() -> int:
    return _read_slurm_number("JOB_NUM_NODES") or _read_slurm_number("NNODES") or 1


def warn_of_unused_nodes(used: int) -> None:
    if used < count_slurm_nodes():
        log.warning(
            "Slurm has allocated %d nodes, and this run uses %d. deploy/sweeper.sbatch starts Ray "
            "on all of them.",
            count_slurm_nodes(),
            used,
        )


def warn_of_unused_gpus(used: int, offered: float) -> None:
    if count_slurm_nodes() > 1 and 0 < used < offered:
        log.warning("Slurm has allocated %d GPUs, and this run's replicas use %d.", offered, used)


def _read_slurm_number(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0
