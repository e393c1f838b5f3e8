"""The logits that `generate` has for one input alone, on which every verdict rests."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sweeper.core.problem import Ids, Tokens
from sweeper.engines.devices import upload
from sweeper.engines.families import text_decoder
from sweeper.engines.generate import generate_logits
from sweeper.engines.graphs import GraphPool
from sweeper.engines.patching import patch_attributes

STREAMS = 4
"""One short sequence cannot fill a card, so several run side by side."""
_MOST_GRAPHED_STEPS = 512  # in all graphs together: each step holds a thousand kernels or more
_PROJECTION_ROWS = 16384  # bounds the float32 copy of a half-precision output layer

# transformers looks at a mask's values to learn that it needs none, which a graph cannot wait for.
# For attention under another name it makes no mask.
_UNMASKED = "sweeper_unmasked"
AttentionInterface.register(_UNMASKED, sdpa_attention_forward)


@dataclass(frozen=True)
class Continuation:
    """After `ids`, the model is made to say `forced`, and then goes on by itself."""

    ids: Tokens
    forced: Tokens
    steps: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ids), self.steps

    @property
    def tokens(self) -> Ids:
        """The input, and then each step's token: -1 where the model is to choose."""
        return np.array([*self.ids, *self.forced, *[-1] * (self.steps - len(self.forced))])


class UnbatchedDecoder:
    """Calls `generate`, or on a GPU a CUDA graph of the same kernels, which is far cheaper to launch.

    A graph is for one length of input. It is used only once it has given the logits of `generate`
    bit for bit.
    """

    def __init__(self, model: Any, may_use_graphs: bool) -> None:
        self._model, self._may_use_graphs = model, may_use_graphs
        self._streams = [torch.cuda.Stream(model.device) for _ in range(STREAMS * may_use_graphs)]
        self.forget()

    def forget(self) -> None:
        """Drop the graphs, and with them their memory."""
        self._pools = {stream: GraphPool() for stream in self._streams}
        self._graphs: dict[tuple[int, int], Callable[[Continuation], Tensor] | None] = {}
        self._stream_of: dict[tuple[int, int], torch.cuda.Stream] = {}
        self._uses: Counter[tuple[int, int]] = Counter()

    def decode(self, continuations: Sequence[Continuation], is_hooked: bool) -> list[Tensor]:
        """For each, its logits twice, as [2, steps, vocabulary].

        The first are from the output layer in float32, and the second as `generate` has them.
        """
        if is_hooked or not self._may_use_graphs:
            return [self._generate(continuation, is_hooked) for continuation in continuations]
        lane, logits = torch.cuda.current_stream(self._model.device), []
        with ExitStack() as stack:
            for stream in self._streams:
                stream.wait_stream(lane)
                stack.callback(lane.wait_stream, stream)
            for continuation in continuations:
                in_turn = self._streams[len(self._stream_of) % len(self._streams)]
                stream = self._stream_of.setdefault(continuation.shape, in_turn)
                with torch.cuda.stream(stream):
                    logits.append(self._decode_on_card(continuation, self._pools[stream]))
        return logits

    def _decode_on_card(self, continuation: Continuation, pool: GraphPool) -> Tensor:
        shape = continuation.shape
        if graph := self._graphs.get(shape):
            return graph(continuation)
        logits = self._generate(continuation, is_hooked=False)
        self._uses[shape] += 1
        # Where the first graph does not match, the cause is in the model, and no other would.
        is_promising = not self._graphs or any(self._graphs.values())
        has_room = sum(steps for _, steps in [*self._graphs, shape]) <= _MOST_GRAPHED_STEPS
        if self._uses[shape] == 2 and is_promising and has_room:
            graph = self._capture(continuation, pool, logits)
            matches = graph is not None and torch.equal(graph(continuation), logits)
            self._graphs[shape] = graph if matches else None
        return logits

    def _capture(
        self, example: Continuation, pool: GraphPool, like: Tensor
    ) -> Callable[[Continuation], Tensor] | None:
        model, head = self._model, self._model.get_output_embeddings()
        tokens, logits = upload(example.tokens, model.device), torch.empty_like(like)

        def decode() -> None:
            ids, forced = tokens[None].split(example.shape, dim=1)
            cache, states = DynamicCache(), list[Tensor]()
            unmasked = (text_decoder(model).config, "_attn_implementation_internal", _UNMASKED)
            with patch_attributes([unmasked]), _keep_states(head, states):
                for step, token in enumerate(forced.split(1, dim=1)):
                    output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
                    logits[1, step] = output.logits[0, -1]
                    ids = torch.where(token < 0, logits[1, step].argmax(), token)
            logits[0] = _project_in_float32(head, states) if _can_project(head) else logits[1]

        def run(continuation: Continuation) -> Tensor:
            tokens.copy_(upload(continuation.tokens, model.device))
            launch()
            return logits.clone()

        if (graph := pool.capture(decode)) is None:
            return None
        launch = graph
        return run

    def _generate(self, continuation: Continuation, is_hooked: bool) -> Tensor:
        ids, forced, states = continuation.ids, continuation.forced, list[Tensor]()
        with _keep_states(self._model.get_output_embeddings(), states):
            native = generate_logits(self._model, [ids], [forced], continuation.steps)[0]
        return torch.stack([self._in_float32(states, native, is_hooked), native])

    def _in_float32(self, states: list[Tensor], native: Tensor, is_hooked: bool) -> Tensor:
        model, head = self._model, self._model.get_output_embeddings()
        if not _can_project(head):
            return native
        # The last calls are the steps': a pass that resets the rotations has one on either side.
        spare = (len(states) - len(native)) // 2
        projected = _project_in_float32(head, states[spare:][: len(native)])
        step = torch.finfo(model.dtype).eps
        if projected.shape == native.shape and projected.to(native).allclose(native, step, step):
            return projected.to(native)
        if is_hooked:  # what a hook did to the logits cannot be done again outside `generate`
            return native
        # The model caps, scales or gathers its logits: have it do the same to these.
        with head.register_forward_hook(lambda *_: projected[None], prepend=True):
            token = upload(np.zeros((1, 1), np.int64), model.device)
            finished: Tensor = model(input_ids=token, use_cache=False).logits[0]
        return finished.to(native)


def _keep_states(head: Any, states: list[Tensor]) -> Any:
    """While it is entered, each call of the output layer adds its last position's input."""
    return head.register_forward_hook(lambda _, args, __: states.append(args[0][0, -1].clone()))


def _can_project(head: Any) -> bool:
    """Whether the output layer is in half precision, with no adapter around it."""
    return head.weight.dtype != torch.float32 and not any(head.children())


def _project_in_float32(head: Any, states: list[Tensor]) -> Tensor:
    hidden = torch.stack(states).to(head.weight.device)
    if hidden.is_cuda and hidden.dtype == head.weight.dtype:  # with no copy of the weights
        logits = torch.mm(hidden, head.weight.T, out_dtype=torch.float32)
    else:
        parts = [hidden.float() @ rows.float().T for rows in head.weight.split(_PROJECTION_ROWS)]
        logits = torch.cat(parts, dim=-1)
    return logits if getattr(head, "bias", None) is None else logits + head.bias.float()
