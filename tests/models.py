"""The real models that the tests use, and tiny random ones. Run it to download the real ones."""

from functools import cache
from importlib import resources

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOL = "HuggingFaceTB/SmolLM2-135M"
SMOL_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 300

_SHAPE = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_FALCON = {**_SHAPE, "tie_word_embeddings": False}
_LLAMA = {**_SHAPE, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
ARCHITECTURES = {
    "gpt2": ("gpt2", _SHAPE),
    "llama": ("llama", {**_LLAMA, "attention_bias": True}),
    "neox": ("gpt_neox", {**_SHAPE, "intermediate_size": 128}),
    "falcon-7b": ("falcon", {**_FALCON, "multi_query": True, "parallel_attn": True}),
    "falcon-40b": ("falcon", {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 2}),
    # No fast path, scaled embeddings, soft-capped logits and a sliding window.
    "gemma2": ("gemma2", {**_LLAMA, "final_logit_softcapping": 5.0, "sliding_window": 4}),
}
WITH_FAST_PATH = [name for name in ARCHITECTURES if name != "gemma2"]


def corpus():
    return (resources.files("sweeper.pairs") / "corpus.txt").read_text()


@cache
def tiny_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([corpus()], TOKENS, special_tokens=["<|end|>"], show_progress=False)
    return transformers.TokenizersBackend(
        tokenizer_object=trained._tokenizer, bos_token="<|end|>", eos_token="<|end|>"
    )


def tiny_model(name="gpt2", rows=TOKENS, **changes):
    kind, shape = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(
        kind,
        **shape | changes,
        vocab_size=rows,
        max_position_embeddings=64,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases start at 0 and gains at 1, which would hide mistakes
            weight += 0.1 * torch.randn_like(weight)
    return model


def save_tiny(folder, name="gpt2", **changes):
    tiny_model(name, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def generates(model, ids, target):
    """Whether plain transformers, decoding greedily, continues `ids` with `target`."""
    inputs = torch.tensor([ids])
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
    for name in (GPT2, PYTHIA, SMOL, SMOL_INSTRUCT):
        transformers.AutoTokenizer.from_pretrained(name)
        load(name)
