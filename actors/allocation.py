"""How much of this machine is ours, under Slurm or in a container."""

import logging
import os

import psutil
from ray._common.utils import get_system_memory
from ray._private.utils import get_num_cpus

log = logging.getLogger(__name__)

_MIB = 1 << 20


def cores() -> int:
    limits = [get_num_cpus(), _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return int(min(filter(None, limits)))


def total_memory() -> int:
    granted = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * (_slurm("CPUS_ON_NODE") or cores())
    return int(min(filter(None, [get_system_memory(), granted * _MIB])))


def free_memory() -> int:
    ours = total_memory() - psutil.Process().memory_info().rss
    return int(max(0, min(psutil.virtual_memory().available, ours)))


def nodes() -> int:
    return _slurm("JOB_NUM_NODES") or _slurm("NNODES") or 1


def warn_of_unused_nodes(used: int) -> None:
    if used < nodes():
        log.warning(
            "Slurm has allocated %d nodes, and this run uses %d. deploy/sweeper.sbatch starts Ray "
            "on all of them.",
            nodes(),
            used,
        )


def warn_of_unused_gpus(used: int, offered: float) -> None:
    if nodes() > 1 and 0 < used < offered:
        log.warning("Slurm has allocated %d GPUs, and this run's replicas use %d.", offered, used)


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0
