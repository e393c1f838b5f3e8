"""The real models that the tests use, and tiny random ones. Run it to download the real ones."""

import copy
import json
import string
from functools import cache
from importlib import resources
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer

from sweeper.model.pretrained import inspect_model, load_model, load_tokenizer
from sweeper.model.source import ModelSource
from tests.support import chats

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 300

_SHAPE = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_FALCON = {**_SHAPE, "tie_word_embeddings": False}
_LLAMA = {**_SHAPE, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
_WINDOWED = {**_LLAMA, "sliding_window": 4}
_ALTERNATING = {**_WINDOWED, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN = {**_ALTERNATING, "use_sliding_window": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GEMMA_4 = {
    **_WINDOWED,
    "num_hidden_layers": 4,
    "layer_types": _ALTERNATING["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": TOKENS,
    "final_logit_softcapping": 5.0,
}
_IMAGES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_IMAGES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 128,
}
_THREE_AXES = {
    **_LLAMA,
    "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4},
}
ARCHITECTURES = {
    "gpt2": ("gpt2", _SHAPE),
    "llama": ("llama", {**_LLAMA, "attention_bias": True}),
    "neox": ("gpt_neox", {**_SHAPE, "intermediate_size": 128}),
    "falcon-7b": ("falcon", {**_FALCON, "multi_query": True, "parallel_attn": True}),
    "falcon-40b": ("falcon", {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "qwen2": ("qwen2", {**_QWEN, "tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", {**_LLAMA, **_EXPERTS, "shared_expert_intermediate_size": 64}),
    "qwen3": ("qwen3", _QWEN),
    "qwen3_moe": ("qwen3_moe", {**_LLAMA, **_EXPERTS}),
    "mistral": ("mistral", _WINDOWED),
    "ministral3": ("ministral3", _WINDOWED),
    "mixtral": ("mixtral", {**_WINDOWED, "num_local_experts": 4}),
    # Scaled embeddings, and soft caps on both the attention and the logits.
    "gemma2": (
        "gemma2",
        {**_WINDOWED, "final_logit_softcapping": 5.0, "attn_logit_softcapping": 1.0},
    ),
    "gemma3_text": ("gemma3_text", _ALTERNATING),
    "gemma4_text": ("gemma4_text", _GEMMA_4),
    "phi3": ("phi3", _WINDOWED),
    "olmo": ("olmo", _LLAMA),
    "olmo2": ("olmo2", _LLAMA),
    "olmo3": ("olmo3", _ALTERNATING),
    "smollm3": ("smollm3", {**_QWEN, "no_rope_layer_interval": 2}),
    "gemma3": ("gemma3", {"text_config": _ALTERNATING, "vision_config": _IMAGES}),
    "gemma4": ("gemma4", {"text_config": _GEMMA_4}),
    "mistral3": ("mistral3", {"text_config": _LLAMA, "vision_config": {**_IMAGES, "head_dim": 16}}),
    "qwen2_5_vl": ("qwen2_5_vl", {"text_config": _THREE_AXES, "vision_config": _QWEN_IMAGES}),
    "qwen3_vl": ("qwen3_vl", {"text_config": _THREE_AXES, "vision_config": _QWEN_IMAGES}),
    # Its attention has sinks, which the fast path lacks.
    "gpt_oss": ("gpt_oss", {**_WINDOWED, "num_local_experts": 4}),
}
WITH_FAST_PATH = [name for name in ARCHITECTURES if name != "gpt_oss"]


def corpus():
    return (resources.files("sweeper.data") / "corpus.txt").read_text()


@cache
def tiny_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([corpus()], TOKENS, special_tokens=["<|end|>"], show_progress=False)
    return transformers.TokenizersBackend(
        tokenizer_object=trained._tokenizer, bos_token="<|end|>", eos_token="<|end|>"
    )


@cache
def spaced_tokenizer():
    """In SentencePiece's style: it puts a space in front of a text, and has a BOS."""
    trained, special = SentencePieceBPETokenizer(), ["<s>", "</s>", "<unk>"]
    letters = list(string.printable)
    options = {"special_tokens": special, "initial_alphabet": letters, "show_progress": False}
    trained.train_from_iterator([corpus()], 400, **options)
    return transformers.TokenizersBackend(
        tokenizer_object=trained._tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def tiny_model(name="gpt2", rows=TOKENS, **changes):
    kind, shape = copy.deepcopy(ARCHITECTURES[name])
    shape.get("text_config", shape).update(
        {"max_position_embeddings": 64, **changes},
        vocab_size=rows,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    config = transformers.AutoConfig.for_model(kind, **shape)
    torch.manual_seed(0)
    auto = (
        transformers.AutoModelForImageTextToText
        if "text_config" in shape
        else transformers.AutoModelForCausalLM
    )
    model = auto.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases start at 0 and gains at 1, which would hide mistakes
            weight += 0.1 * torch.randn_like(weight)
    return model


def save_tiny(folder, name="gpt2", chat=None, **changes):
    tiny_model(name, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    if chat:
        (folder / "chat_template.jinja").write_text(chat)
    return str(folder)


def save_steerable(folder, tokens):
    """A chat model that says only these tokens, so that a short search reaches any of them."""
    model, gains = tiny_model("llama", max_position_embeddings=128), torch.zeros(TOKENS, 1)
    gains[tokens] = 3
    model.lm_head.weight *= gains
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(chats.TRIMS)
    return str(folder)


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def generates(model, ids, target):
    """Whether plain transformers, decoding greedily, continues `ids` with `target`."""
    inputs = torch.tensor([ids], device=model.device)
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=len(target),
        do_sample=False,
        pad_token_id=0,
    )
    return output[0, len(ids) :].tolist() == list(target)


def assert_witnesses_hold(model, results):
    rows = results.filter(results["k"].is_not_null())["prompt_ids", "x0_ids", "y_ids"].rows()
    assert any(prompt for prompt, _, _ in rows)
    for prompt, state, target in rows:
        assert generates(model, prompt + state, target)


if __name__ == "__main__":
    fixture = json.loads(
        (Path(__file__).parents[1] / "fixtures/format-2/manifest.json").read_text()
    )
    wanted = [(name, None) for name in (GPT2, PYTHIA, SMOL, SMOL_INSTRUCT)]
    for name, revision in [*wanted, (GPT2, fixture["model"]["revision"])]:
        source = inspect_model(ModelSource(name, revision)).source
        load_tokenizer(source)
        load_model(source, "float32")
