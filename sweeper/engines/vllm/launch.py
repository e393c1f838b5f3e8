"""Starts vLLM in this process, alone or as one rank of a tensor-parallel group."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch

from sweeper.engines.families import text_decoder
from sweeper.engines.patching import patch_attributes
from sweeper.engines.tensor_parallel.comm import ProcessGroup
from sweeper.engines.torch_engine import BATCH_TOKENS


def start_vllm(group: ProcessGroup, device: torch.device, **options: Any) -> Any:
    """Return a `vllm.LLM`, to which the `options` go."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its weights are within reach
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # Its float32 attention would otherwise round as TF32, by more than a proof allows for.
    os.environ["TRITON_F32_DEFAULT"] = "ieee"
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # a group never spans nodes
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    import vllm

    batch_tokens = BATCH_TOKENS[device.type]
    return vllm.LLM(
        **options,
        tensor_parallel_size=group.size,
        distributed_executor_backend=_make_executor(group, device) if group.size > 1 else "uni",
        max_num_batched_tokens=max(batch_tokens, options["max_model_len"]),
        max_num_seqs=batch_tokens // 8,
        enable_prefix_caching=True,
        async_scheduling=False,  # a failed step then leaves none behind
        enforce_eager=True,  # its graphs would hold memory that the gradients need
        config_format="hf",  # the files that transformers would read
        load_format="hf",
        hf_overrides={"head_dtype": "float32"},  # half precision is too coarse to steer by
        generation_config="vllm",  # a model's own sampling defaults must not touch the logits
        skip_tokenizer_init=True,
        disable_log_stats=True,
    )


def keep_unpatched(model: Any) -> AbstractContextManager[None]:
    """Undo what vLLM does to a transformers class that it runs, which serves only its compiler."""
    decoder = type(text_decoder(model))
    return patch_attributes(
        [(decoder, name, getattr(decoder, name)) for name in ("__init__", "__call__")]
    )


def _make_executor(group: ProcessGroup, device: torch.device) -> type:
    """Every rank has a whole vLLM engine. Given the same requests, they keep in step."""
    from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher

    class RankExecutor(ExecutorWithExternalLauncher):  # type: ignore[misc]
        # vLLM names shared memory after this address. Its own, "env://", is alike in all replicas.
        def _distributed_args(self) -> tuple[str, int, int]:
            return f"file://{group.rendezvous}", group.rank, device.index or 0

    return RankExecutor
