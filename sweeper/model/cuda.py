"""The GPUs that this process can use, and why it cannot use the others."""

import logging
import os
from functools import cache
from pathlib import Path

import torch

from sweeper.core.errors import InputError, first_line

log = logging.getLogger(__name__)

_DRIVER = Path("/dev/nvidiactl")


def local_card_bytes() -> int | None:
    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return min(
        (torch.cuda.get_device_properties(card).total_memory for card in cards), default=None
    )


def wants_cuda(device: str) -> bool:
    if device == "cpu":
        return False
    if (obstacle := _obstacle()) is None:
        return True
    if device == "cuda":
        raise InputError(f"The device is cuda, but {obstacle}")
    if _DRIVER.exists() and not _are_hidden():
        _warn_once(f"This machine has a GPU, but the CPU is used: {obstacle}")
    return False


def _obstacle() -> str | None:
    if torch.cuda.is_available():
        return _too_old()
    if torch.version.cuda is None:
        absent = "" if _DRIVER.exists() else " No GPU is to be seen here either."
        return f"torch {torch.__version__} was built without CUDA.{absent}"
    if _are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU. Under Slurm, give sbatch --gpus-per-node."
    if not _DRIVER.exists():
        return (
            f"there is no GPU here ({_DRIVER} is missing). A container sees GPUs only through "
            "NVIDIA's container runtime."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"torch, built for CUDA {torch.version.cuda}, cannot start it: {first_line(error)}"
    return "torch finds no GPU."


def _too_old() -> str | None:
    built = [
        int(name.split("_")[1].rstrip("af")) for name in torch.cuda.get_arch_list() if "sm_" in name
    ]
    if not built:
        return None
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor >= min(built):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()}: its "
        f"compute capability is {major}.{minor}, and the least is {min(built) / 10}."
    )


def _are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
