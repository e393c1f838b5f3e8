"""A small study file, and two models for it."""

import json

from tests.support import models

BASE = {"pairs": {"states": 6, "lengths": [3], "unit": "word"}, "budget": 1500, "max_k": 3}


def written(folder, vary, **keys):
    (folder / "study.yaml").write_text(json.dumps({**BASE, **keys, "vary": vary}))
    return folder / "study.yaml"


def save_models(folder):
    """Saves `small` and `large`, whose tokenizers differ."""
    models.save_tiny(folder / "small")
    models.tiny_model("llama", rows=400).save_pretrained(folder / "large")
    models.spaced_tokenizer().save_pretrained(folder / "large")
    return folder
