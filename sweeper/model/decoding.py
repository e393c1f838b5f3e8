"""Checks that a model is causal, and reads how its `generate` differs from an argmax."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import transformers

from sweeper.core.errors import InputError
from sweeper.core.problem import Tokens
from sweeper.model.source import CONFIG, ModelSource

_OTHER_HEADS = "Classification|QuestionAnswering|MultipleChoice|Reward"
_GREEDY_VALUES: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1.0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config")),
    **dict.fromkeys(("exponential_decay_length_penalty", "penalty_alpha", "dola_layers")),
}


@dataclass(frozen=True)
class Decoding:
    """A model's stop tokens, and its generation settings that depart from greedy decoding."""

    stop_ids: Tokens = ()
    unlike_argmax: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    """Each such setting's value, and the value that turns it off."""

    @classmethod
    def of(cls, settings: Mapping[str, Any], config: Any) -> Self:
        default = getattr(config.get_text_config(), "eos_token_id", None)
        stops = settings.get("eos_token_id", default)
        return cls(
            (stops,) if isinstance(stops, int) else tuple(stops or ()),
            {
                name: (settings[name], off)
                for name, off in _GREEDY_VALUES.items()
                if settings.get(name) not in (None, off, [])
            },
        )


def read_decoding(source: ModelSource, config: Any) -> Decoding:
    # Older models have only the second.
    path = source.find("generation_config.json") or source.find(CONFIG)
    return Decoding.of(json.loads(path.read_text()) if path else {}, config)


def not_causal_error(source: ModelSource, why: str) -> InputError:
    return InputError(f"The model '{source.name}' is not a causal language model: {why}.")


def check_configuration(source: ModelSource, config: Any) -> None:
    """Refuse a model whose configuration shows that it is not a causal language model."""
    kind, text = type(config), config.get_text_config()
    heads = [name for name in config.architectures or () if re.search(_OTHER_HEADS, name)]
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder:
        raise not_causal_error(source, "it is an encoder and a decoder")
    if heads:
        raise not_causal_error(
            source, f"it is a {heads[0]}, which gives scores and not a next token"
        )
    if (
        (is_masked and not any(getattr(text, name, False) for name in ("is_decoder", "causal")))
        or getattr(text, "attn_type", None) == "bi"
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or getattr(text, "is_causal", True) is False
    ):
        raise not_causal_error(source, "it attends both ways")
    if not (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        or "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    ):
        raise not_causal_error(source, f"transformers has none of the type '{config.model_type}'")


def check_attention(source: ModelSource, model: Any) -> None:
    """Refuse a model that attends both ways: it has a gradient from a position to a later one."""
    embedded: list[torch.Tensor] = []

    def capture(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(capture):
        logits = model(input_ids=torch.tensor([[5, 6, 7]], device=model.device)).logits
        (gradient,) = torch.autograd.grad(logits[0, 0].max(), embedded[0])
    if gradient.flatten(0, 1)[-1].nan_to_num().any():
        raise not_causal_error(source, "it attends both ways")
