"""Uses a model that the caller has loaded, and may have changed since."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from sweeper.core.engine import ROUNDING, estimate_rounding
from sweeper.core.errors import InputError
from sweeper.engines.families import find_family
from sweeper.engines.generate import generate_logits
from sweeper.engines.hooks import find_hooks
from sweeper.engines.torch_engine import TorchEngine
from sweeper.model.adapters import check_settings
from sweeper.model.decoding import Decoding, check_attention, check_configuration, not_causal_error
from sweeper.model.pretrained import ModelFacts, load_model, load_tokenizer
from sweeper.model.shape import measure_shape
from sweeper.model.source import ModelSource

_PROBE_LENGTH, _PROBE_STEPS, _PROBE_SLICES = 48, 4, 16


@dataclass(frozen=True)
class ModelDescription:
    """The facts and the tokenizer that a job would otherwise read from the model's files."""

    facts: ModelFacts
    tokenizer: Any


class InMemoryModel:
    """The caller's model and tokenizer, which are left as they were after each use."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._given, self._tokenizer = model, tokenizer
        model = self._model
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError("A loaded model needs its tokenizer: Searcher(model, tokenizer).")
        self._source = ModelSource(model.name_or_path or type(model).__name__)
        check_configuration(self._source, model.config)
        if model.get_output_embeddings() is None:
            raise not_causal_error(self._source, "it has no output layer; use AutoModelForCausalLM")
        if model.device.type == "meta":
            raise InputError("The model's weights are not loaded: it is on the device 'meta'.")
        if any(weight.is_inference() for weight in model.parameters()):
            raise InputError(
                "The model was made under torch.inference_mode, so it can give no gradients. "
                "Load it outside that block."
            )
        if find_family(model) is None:
            with self._freeze():
                check_attention(self._source, model)

    def job_keys(self) -> dict[str, Any]:
        """Return the job keys that say where the model came from, for a command that resumes."""
        dtype = str(self._model.dtype).removeprefix("torch.")
        if dtype not in ROUNDING:
            raise InputError(f"The model is in {dtype}. Use one of {', '.join(ROUNDING)}.")
        commit = getattr(self._model.config, "_commit_hash", None)
        return {"model": self._source.name, "revision": commit, "dtype": dtype}

    def loaded(self, *, for_a_run: bool) -> ModelDescription:
        """Describe the model. Only a run needs its fingerprint, which reads all the weights."""
        model = self._model
        settings = getattr(model, "generation_config", None)
        decoding = Decoding.of(settings.to_diff_dict() if settings else {}, model.config)
        facts = ModelFacts(self._source, "", measure_shape(model), decoding)
        if for_a_run:
            with self._freeze():
                facts = _add_identity(facts, model, self._tokenizer)
        return ModelDescription(facts, self._tokenizer)

    def describe_state(self) -> object:
        """Return a value that changes when the model is trained, moved or hooked. It reads no weight."""
        weights = [(weight.data_ptr(), weight._version) for weight in self._model.parameters()]
        return weights, find_hooks(list(self._model.modules()))

    @contextmanager
    def engine(self) -> Iterator[TorchEngine]:
        """Yield a new engine, since training would outdate what an old one has cached."""
        with self._freeze():
            yield TorchEngine(self._model, prepares=False)

    @property
    def _model(self) -> Any:
        model = getattr(self._given, "_orig_mod", self._given)  # under torch.compile
        for name, adapter in getattr(model, "peft_config", {}).items():
            check_settings(name, adapter.to_dict())
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not isinstance(model, PreTrainedModel):
            raise InputError(
                "The model should be a hub id, a folder or a transformers model, "
                f"not {type(model).__name__}."
            )
        return model

    @contextmanager
    def _freeze(self) -> Iterator[None]:
        """Put the model in evaluation mode with no weight gradients, and restore it afterwards."""
        model = self._model
        training = [module for module in model.modules() if module.training]
        learning = [weight for weight in model.parameters() if weight.requires_grad]
        try:
            model.eval().requires_grad_(False)
            # The caller's modes would stop gradients, or change the precision that is recorded.
            with torch.inference_mode(False), torch.autocast(model.device.type, enabled=False):
                yield
        finally:
            for module in training:
                module.training = True
            for weight in learning:
                weight.requires_grad_()


def describe_as_loaded(facts: ModelFacts, dtype: str) -> ModelFacts:
    """Load a model's files, and return the facts that it has once it is in memory."""
    return _add_identity(facts, load_model(facts.source, dtype), load_tokenizer(facts.source))


def _add_identity(facts: ModelFacts, model: Any, tokenizer: Any) -> ModelFacts:
    fingerprint, (probe, tolerance) = _hash_weights(model, tokenizer), _run_probe(model)
    return replace(facts, fingerprint=fingerprint, probe=probe, probe_tolerance=tolerance)


def _hash_weights(model: Any, tokenizer: Any) -> str:
    """Hash every weight that is in use, since fine-tuning may have changed only a few."""
    scales, idle = [], set()
    for layer in (module for module in model.modules() if hasattr(module, "lora_A")):
        active = [] if layer.disable_adapters else layer.active_adapters
        scales.append([layer.scaling.get(name) for name in active])
        for part in (layer.lora_A, layer.lora_B):
            idle |= {id(linear.weight) for name, linear in part.items() if name not in active}
    digest = hashlib.sha256(json.dumps([sorted(tokenizer.get_vocab().items()), scales]).encode())
    for weight in (weight for weight in model.parameters() if id(weight) not in idle):
        digest.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:40]


@torch.no_grad()
def _run_probe(model: Any) -> tuple[tuple[float, ...], float]:
    """Return the model's answers to fixed inputs, and how far another's may be from them.

    Hooks and the configuration change a model too, and show only in what it says.
    """
    tokens = len(model.get_input_embeddings().weight)
    ids = torch.arange(1, 17, device=model.device) % tokens
    logits = model(input_ids=ids[None]).logits[0].float()
    # A hook may act only on a longer input, only on the steps of `generate`, or on a few tokens.
    positions = measure_shape(model).max_positions or _PROBE_LENGTH
    longer = [token % tokens for token in range(1, min(_PROBE_LENGTH, positions) - _PROBE_STEPS)]
    steps = generate_logits(model, [longer], [tuple(longer[:_PROBE_STEPS])], _PROBE_STEPS)[0]
    answers = [logits.log_softmax(-1)[:, :4].nan_to_num().flatten(), _sketch(steps).flatten()]
    # In half precision, a weaker hook can move them less than other hardware would.
    dtype = "float32" if find_hooks(list(model.modules())) else str(model.dtype)
    largest = float(logits.nan_to_num(0.0, 0.0, 0.0).abs().max())
    return (
        tuple(round(value, 4) for part in answers for value in part.tolist()),
        estimate_rounding(dtype.removeprefix("torch."), largest),
    )


def _sketch(logits: Tensor) -> Tensor:
    """Sum the logits to [rows, slices]. Each counts once, and a sum rounds about as one does."""
    signed = logits.nan_to_num(0.0, 1e3, -1e3)
    signed[:, 1::2] *= -1
    slices = signed.double().tensor_split(min(_PROBE_SLICES, logits.shape[1]), dim=1)
    return torch.stack([part.sum(1) / part.shape[1] ** 0.5 for part in slices], dim=1)
