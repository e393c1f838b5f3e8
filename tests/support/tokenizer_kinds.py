"""Tiny random models with the kinds of tokenizer that large models have."""

import json
from functools import cache

import torch
import transformers
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.support import chats
from tests.support.models import corpus

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def _trained(pre_tokenizer, size, alphabet=()):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=list(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus(), *["\n\n"] * 200], trainer)
    return tokenizer


def _byte_level(add_prefix_space=False):
    split = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer = _trained(split, 450, pre_tokenizers.ByteLevel.alphabet())
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pieces():
    """A vocabulary and its merges, with runs of spaces, and bytes for all that it lacks."""
    model = json.loads(_trained(pre_tokenizers.Metaspace(), 250).to_str())["model"]
    vocabulary = {token: None for token in model["vocab"] if "\n" not in token}
    merges = [tuple(merge) for merge in model["merges"] if "\n" not in "".join(merge)]
    tokens = [*vocabulary, *_BYTES, "▁▁", "▁▁▁▁"]
    return {token: i for i, token in enumerate(tokens)}, [*merges, ("▁", "▁"), ("▁▁", "▁▁")]


def _wrapped(tokenizer, chat=chats.TRIMS, **options):
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=chat, **options
    )


def _framing(tokenizer, form):
    tokens = [(token, tokenizer.token_to_id(token)) for token in form.split() if token != "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(single=form, special_tokens=tokens)
    return tokenizer


def byte_level():
    """GPT-2's kind: it adds nothing to a text."""
    return _wrapped(_byte_level(), bos_token="<s>")


def sentencepiece():
    """Mistral's kind: a start token, and a space in front of a text that has none."""
    vocabulary, merges = _pieces()
    return transformers.LlamaTokenizer(
        vocab=vocabulary, merges=merges, add_bos_token=True, chat_template=chats.SPACED
    )


def always_a_space():
    """Llama 2's own files: a space in front of every text, and after every special token."""
    tokenizer = Tokenizer(models.BPE(*_pieces(), unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return _wrapped(_framing(tokenizer, "<s> $A"), chats.SPACED, bos_token="<s>")


def prefix_space():
    """Byte-level, and saved with add_prefix_space."""
    return _wrapped(_byte_level(add_prefix_space=True), add_prefix_space=True)


def two_starts():
    """GLM's kind: two tokens start every text, and neither is the BOS."""
    tokenizer = _byte_level()
    tokenizer.add_special_tokens(["[go]", "<now>"])
    return _wrapped(_framing(tokenizer, "[go] <now> $A"), "[go]<now>" + chats.TRIMS)


def ends_every_text():
    """Saved for training: it puts an end-of-text token after a text too."""
    return _wrapped(_framing(_byte_level(), "<s> $A </s>"), bos_token="<s>")


def unknown_token():
    """It has no bytes to fall back on, so a letter that it has not seen becomes <unk>."""
    tokenizer = _trained(pre_tokenizers.Metaspace(), 300, map(chr, range(32, 127)))
    tokenizer.decoder = decoders.Metaspace()
    return _wrapped(tokenizer, unk_token="<unk>")


def drops_letters():
    """Its normaliser takes out what is not ASCII, and leaves no sign of it."""
    tokenizer = _byte_level()
    tokenizer.normalizer = normalizers.Replace(Regex(r"[^\x00-\x7f]"), "")
    return _wrapped(tokenizer)


def plain_markers():
    """The markers of its chat template are tokens, but are not flagged as special."""
    tokenizer = _byte_level()
    tokenizer.add_tokens(chats.MARKERS)
    return _wrapped(tokenizer, chats.MARKED)


def reply_header():
    """gpt-oss's kind: each finished reply has a header that the generation prompt lacks."""
    tokenizer = _byte_level()
    tokenizer.add_special_tokens([*chats.MARKERS, "<|channel|>", "<|message|>"])
    return _wrapped(tokenizer, chats.WITH_A_HEADER)


KINDS = {
    kind.__name__: kind
    for kind in (
        *(byte_level, sentencepiece, always_a_space, prefix_space, two_starts, ends_every_text),
        *(unknown_token, drops_letters, plain_markers, reply_header),
    )
}


def build(kind, chat=None, width=32):
    """A new model, and a new tokenizer of this kind."""
    tokenizer = KINDS[kind]()
    tokenizer.chat_template = chat or tokenizer.chat_template
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval(), tokenizer


shared = cache(build)
"""For tests that change neither."""


def save(folder, kind, **options):
    for part in build(kind, **options):
        part.save_pretrained(folder)
    return str(folder)
