"""What the ranks of a full-size Falcon-40B exchange, counted on the meta device."""

from collections import Counter

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.shapes import configuration
from sweeper.core.problem import Alphabet, Problem
from sweeper.engines.devices import Lanes
from sweeper.engines.packed.model import make_packed_model
from sweeper.engines.tensor_parallel.comm import ProcessGroup
from sweeper.engines.tensor_parallel.sharding import connect_shards, measure_shards, plan_shards
from tests.integration.engines.support import skip_if_older


@torch.no_grad()
def test_a_scoring_batch_makes_one_sum_a_layer_and_blocks_the_host_once(monkeypatch):
    skip_if_older("Falcon takes the general path")
    sums, group = Counter(), ProcessGroup(rank=1, size=4)
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda tensor, **_: sums.update([tensor.device.type])
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(configuration("Falcon-40B"), dtype=torch.bfloat16)
        for (module, name), shape in measure_shards(plan := plan_shards(model), group).items():
            setattr(module, name, torch.nn.Parameter(torch.empty(shape, dtype=torch.bfloat16)))
    connect_shards(model.eval(), plan, group)
    packed = make_packed_model(model, Lanes(model))
    problem = Problem((), tuple(range(18)), (5,), Alphabet(np.arange(300)))
    sums.clear()
    logits = packed.run([(problem, np.arange(64)[:, None])], differentiable=False).logits
    group.end_call(out_of_memory=False)
    assert logits.shape == (64, model.config.vocab_size)
    assert sums == {"meta": 60 + 2, "cpu": 1}  # the layers, the embedding and the logits
