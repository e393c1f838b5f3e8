"""Tensors that hold real numbers on the CPU, and say that they lie on `sim:0` or `sim:1`.

As with GPUs, mixing two devices raises, and reading a value waits. `transfers` counts those waits.
Importing this changes torch for the whole process, so only `pretend_cases.py` does.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("sim")
torch.autograd.set_multithreading_enabled(False)

aten, HOST = torch.ops.aten, torch.device("cpu")
_MAY_INDEX_FROM_THE_HOST = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)
_READS_A_VALUE = (aten._local_scalar_dense.default, aten.nonzero.default)
transfers = Counter()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers, device):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, numbers.shape, **layout, dtype=numbers.dtype, device=device
        )
        tensor.numbers = numbers
        return tensor

    def __repr__(self):
        return f"OnDevice({self.device}, {list(self.shape)})"

    def tolist(self):
        transfers["tolist"] += 1
        return self.numbers.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


class PretendDevices(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _compute(operation, args, kwargs or {})


def _compute(operation, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    any_on_device = any(isinstance(one, OnDevice) for one in tensors)
    if not any_on_device and torch.device(kwargs.get("device") or HOST).type != "sim":
        return operation(*args, **kwargs)
    devices = {one.device for one in tensors if one.ndim or one.device != HOST}
    if operation in _MAY_INDEX_FROM_THE_HOST:
        devices -= {HOST}
    if len(devices) > 1 and operation is not aten.copy_.default:
        raise RuntimeError(f"{operation} has tensors on several devices: {devices}")
    device = torch.device(kwargs.get("device") or next(iter(devices), HOST))
    if device == HOST or operation in _READS_A_VALUE:
        transfers[str(operation)] += 1
    on_host = kwargs | {"device": HOST} if "device" in kwargs else kwargs
    real_args, real_kwargs = tree_map_only(OnDevice, lambda one: one.numbers, (args, on_host))
    result = operation(*real_args, **real_kwargs)
    first = next((one.alias_info for one in operation._schema.arguments), None)
    if first is not None and first.is_write:
        return args[0]
    if device == HOST:
        return result
    return tree_map_only(torch.Tensor, lambda one: OnDevice(one, device), result)
