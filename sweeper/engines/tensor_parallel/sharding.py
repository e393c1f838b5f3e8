"""Tensor parallelism: which part of each weight a rank holds, and where the ranks exchange results."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sweeper.engines.families import attention_projection, find_family, text_decoder
from sweeper.engines.patching import patch_attributes
from sweeper.engines.tensor_parallel.comm import ProcessGroup

# The styles of transformers' plans, and some of our own, with the dimension that each one cuts.
_CUTS: dict[str, dict[str, int]] = {
    "colwise": {"weight": 0, "bias": 0},
    "colwise_qkv": {"weight": 0, "bias": 0},
    "colwise_gather_output": {"weight": 0, "bias": 0},
    "rowwise": {"weight": 1},
    "rowwise_split_input": {"weight": 1},
    "replicated_with_grad_allreduce": {},  # the weights are frozen
    "vocabulary": {"weight": 0},
    "experts": {"gate_up_proj": 1, "down_proj": 2},
}
_MOSTLY = 0.8  # of the layers' weights must be cut, or a split by layers holds less


def plan_shards(model: Any) -> dict[nn.Module, str] | None:
    """The style of each module that is split; None for a model that cannot be. It needs no weights."""
    family, decoder = find_family(model), text_decoder(model)
    styles = (family and family.plan) or getattr(decoder.config, "base_model_tp_plan", None)
    if (
        not styles
        or getattr(decoder.config, "alibi", False)
        or hasattr(model.config, "quantization_config")
    ):
        return None
    embedding, plan = model.get_input_embeddings(), {}
    for name, module in decoder.named_modules():
        if name.endswith(".experts"):
            if not _has_plain_experts(module):
                return None
            plan[module] = "experts"
        elif module is not embedding and (style := styles.get(re.sub(r"\.\d+\.", ".*.", name))):
            if style not in _CUTS or (_CUTS[style] and not isinstance(module, nn.Linear | Conv1D)):
                return None
            plan[module] = style
    tables = sum(m.weight.numel() for m in decoder.modules() if isinstance(m, nn.Embedding))
    if count_sharded_parameters(plan) < _MOSTLY * (
        sum(p.numel() for p in decoder.parameters()) - tables
    ):
        return None
    return plan | {embedding: "vocabulary", model.get_output_embeddings(): "colwise_gather_output"}


def count_sharded_parameters(plan: dict[nn.Module, str]) -> int:
    return sum({id(weight): weight.numel() for *_, weight, _ in _cuts(plan)}.values())


def measure_shards(
    plan: dict[nn.Module, str], group: ProcessGroup
) -> dict[tuple[nn.Module, str], torch.Size]:
    """The shape of this rank's part of each weight that is cut, by its module and its name."""
    shapes = {}
    for module, name, weight, cut in _cuts(plan):
        sizes, span = list(weight.shape), group.span(weight.shape[cut])
        is_gathered = plan[module] in ("vocabulary", "colwise_gather_output")
        sizes[cut] = span.stop - span.start if is_gathered else sizes[cut] // group.size
        shapes[module, name] = torch.Size(sizes)
    return shapes


@contextmanager
def load_only_shard(group: ProcessGroup) -> Iterator[None]:
    """transformers reads only this rank's slice of a weight whose place is held by a DTensor."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh, post_init = DeviceMesh("cpu", list(range(group.size))), PreTrainedModel.post_init

    def with_shards(model: Any) -> None:
        post_init(model)
        if not isinstance(model, GenerationMixin):  # one of its parts
            return
        built.append((model, plan := plan_shards(model) or {}))
        for module, name, weight, cut in list(_cuts(plan)):
            # Where matrices are stacked, each rank takes the same part of each.
            stacked = 3 if plan[module] == "colwise_qkv" else 2 if name == "gate_up_proj" else 1
            place = _StridedShard(cut, split_factor=stacked) if stacked > 1 else Shard(cut)
            shard = distribute_tensor(weight.detach(), mesh, [place], src_data_rank=None)
            setattr(module, name, nn.Parameter(shard))

    built: list[tuple[Any, dict[nn.Module, str]]] = []
    with patch_attributes([(PreTrainedModel, "post_init", with_shards)]):
        yield
    model, plan = built[-1]
    local: dict[int, nn.Parameter] = {}
    for module, name, weight, _ in list(_cuts(plan)):
        if id(weight) not in local:  # the embedding may be the output layer too
            local[id(weight)] = nn.Parameter(weight.to_local().contiguous(), requires_grad=False)
        setattr(module, name, local[id(weight)])
    connect_shards(model, plan, group)


def connect_shards(model: Any, plan: dict[Any, str], group: ProcessGroup) -> None:
    """Have a model whose weights are this rank's parts exchange its results with the others.

    Plain tensors and a few hooks cost the host far less than DTensors do.
    """
    parallel_attention = _find_parallel_attention(model)
    for module, style in plan.items():
        if style == "vocabulary":
            # Through the module's own lookup, since some models scale their embeddings there.
            module.forward = partial(group.look_up, module.forward, module.num_embeddings)
            module.padding_idx = None
        elif _CUTS[style]:
            module.register_forward_pre_hook(partial(_before, group, style))
            after = "deferred" if module in parallel_attention else style
            module.register_forward_hook(partial(_after, group, after))
        if style.startswith("rowwise") and group.rank > 0 and module.bias is not None:
            module.bias = nn.Parameter(torch.zeros_like(module.bias), False)  # it is added once
    # These count their heads or columns, where the others go by the width of their input.
    for module in model.modules():
        if type(module).__name__ == "FalconAttention":
            module.num_heads //= group.size
            module.num_kv_heads //= group.size
        elif type(module).__name__ == "GPT2Attention":
            module.split_size //= group.size
        elif isinstance(module, Conv1D):
            module.nf = module.weight.shape[1]


def _find_parallel_attention(model: Any) -> set[nn.Module]:
    """The attention outputs that only get added to the MLP's, so that one sum serves both."""
    config = text_decoder(model).config
    keys = ("new_decoder_architecture", "parallel_attn", "use_parallel_residual")
    if find_family(model) is None or not any(getattr(config, key, False) for key in keys):
        return set()
    return {attention_projection(model, layer) for layer in range(config.num_hidden_layers)}


def _before(
    group: ProcessGroup, style: str, module: Any, args: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    if style == "rowwise":
        return args
    if style == "rowwise_split_input":
        return (group.enter(args[0])[..., group.span(module.in_features)],)
    return tuple(map(group.enter, args))  # experts also take their routing weights


def _after(group: ProcessGroup, style: str, module: Any, _: Any, output: Tensor) -> Tensor:
    if style == "colwise_gather_output":
        return group.gather(output, module.out_features)
    if style == "deferred":
        return group.defer(output)
    return output if style.startswith("colwise") else group.sum(output)


def _cuts(plan: dict[nn.Module, str]) -> Iterator[tuple[nn.Module, str, Any, int]]:
    for module, style in plan.items():
        for name, cut in _CUTS[style].items():
            if (weight := getattr(module, name, None)) is not None:
                is_transposed = isinstance(module, Conv1D) and name == "weight"
                yield module, name, weight, 1 - cut if is_transposed else cut


def _has_plain_experts(module: Any) -> bool:
    """Stacked as [experts, out, in], with the gate above what it gates, and no biases."""
    weights = {name for name, _ in module.named_parameters()}
    return (
        weights == set(_CUTS["experts"])
        and not getattr(module, "is_transposed", False)
        and getattr(module, "is_concatenated", True)
    )
