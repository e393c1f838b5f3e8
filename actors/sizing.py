"""How many replicas to ask for, and how large each one is."""

import math
from dataclasses import dataclass

import ray
import torch

from actors import allocation
from sweeper.core.errors import InputError
from sweeper.engines.torch_engine import BATCH_TOKENS
from sweeper.model.cuda import local_card_bytes, wants_cuda
from sweeper.model.hardware import (
    ASSUMED_CARD_GIB,
    GIB,
    Choice,
    choose_engine,
    vllm_is_installed,
)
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
    cores = allocation.cores()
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
    if footprint.weights > (memory := allocation.total_memory()):
        raise InputError(
            f"The model takes {footprint.weights / GIB:.0f} GiB in {setting.dtype}, and this "
            f"machine offers {memory / GIB:.0f} GiB and no GPU in use. 'sweeper plan' says what it needs."
        )
    replicas = job.replicas or _fitting_on_cpus(setting, choice, cores, allocation.free_memory())
    return Size(replicas, job.runtime.cpus or max(1, cores // replicas), 0, choice.group)


def cluster_size(setting: Setting) -> Size:
    """The nodes may not exist yet, so each replica checks its own cards again."""
    job, resources = setting.job, ray.cluster_resources()
    on_gpus = job.device == "cuda" or (job.device == "auto" and bool(resources.get("GPU")))
    on_gpus = on_gpus if job.gpus is None else job.gpus > 0 and job.device != "cpu"
    card = _card_bytes(job.runtime.gpu_memory_gib) if on_gpus else None
    # A group that is larger than it must be is asked for only if a node is known to hold it.
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    most = int(max((node.get("GPU", 0) for node in nodes), default=0))
    if card and not most:  # a cloud's node that holds 3 cards has 4
        most = 1 << (min(setting.footprint.groups("torch", card), default=1) - 1).bit_length()
    has_vllm = job.engine == "vllm" or vllm_is_installed()
    choice = choose_engine(setting.footprint, setting.engine, job.gpus, card, has_vllm, most)
    group, cpus = choice.group, job.runtime.cpus or 1
    if on_gpus:
        fitting = sum(int(node.get("GPU", 0)) // group for node in nodes)
        allocation.warn_of_unused_gpus((job.replicas or fitting) * group, resources.get("GPU", 0))
        return Size(job.replicas or max(1, fitting), cpus, group, group)
    sizes = [(int(node["CPU"]), int(node.get("memory", 0))) for node in nodes if node.get("CPU")]
    if sizes and not (job.runtime.cpus or job.replicas):
        # Ray places by cores, so a replica reserves those that go with its part of the memory.
        shares = [cores / _fitting_on_cpus(setting, choice, cores, room) for cores, room in sizes]
        cpus = min(math.ceil(max(shares)), *(cores for cores, _ in sizes))
    return Size(job.replicas or max(1, sum(cores // cpus for cores, _ in sizes)), cpus, 0, group)


def _card_bytes(stated_gib: float | None) -> float:
    """The nodes of a Slurm job are taken to be like the driver's."""
    local = local_card_bytes() if allocation.nodes() > 1 else None
    return stated_gib * GIB if stated_gib else local or ASSUMED_CARD_GIB * GIB


def _fitting_on_cpus(setting: Setting, choice: Choice, cores: int, memory: int) -> int:
    """One thread a replica is the most efficient, but each replica holds the weights again."""
    footprint = setting.footprint
    ranks = choice.group if footprint.is_tensor_parallel(choice.group) else 1
    needed = ranks * footprint.per_card(choice.engine, ranks, BATCH_TOKENS["cpu"])
    by_cores = cores // (setting.job.runtime.cpus or ranks * (1 if cores <= 8 else 4))
    return 1 if choice.engine == "vllm" else max(1, min(by_cores, memory // needed))
