"""Planted pairs: targets with a known witness, which a search is not told."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from transformers import AutoModelForCausalLM, AutoTokenizer

from sweeper.core.problem import Alphabet, Ids, Problem, Tokens
from sweeper.engines.torch_engine import TorchEngine

STATE_TOKENS = 8
_RANDOM_PROMPTS = 3000
_CORPUS_CHARACTERS = 400_000
_LEAST_MARGIN = 0.01  # so that no rounding decides whether a witness is one
_BATCH = 96
_IDS = pl.List(pl.Int64)
_SCHEMA = pl.Schema({"x0_ids": _IDS, "y_ids": _IDS, "witness": _IDS, "witnesses": pl.Int64()})


def read_planted_pairs(
    folder: Path, model: str, corpus: Path, *, k: int, states: int, per_state: int, seed: int
) -> pl.DataFrame:
    """Give pairs that have a `witness` of k tokens. Each state's are made once, and kept in `folder`.

    A state gives those of its targets that the fewest prompts led to. `witnesses` counts them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{model.replace('/', '--')}-{corpus.stem}-k{k}-seed{seed}"
    files = [folder / f"{stem}-state{index}.jsonl" for index in range(states)]
    if missing := [index for index, file in enumerate(files) if not file.exists()]:
        planter = Planter(model, corpus)
        for index in missing:
            pairs = planter.plant(k, np.random.default_rng([seed, k, index]))
            pairs.write_ndjson(unfinished := files[index].with_suffix(".part"))
            unfinished.rename(files[index])
    return pl.concat(pl.read_ndjson(file, schema=_SCHEMA).head(per_state) for file in files)


class Planter:
    """Passes prompts in front of a corpus's states, and sees what the model then says."""

    def __init__(self, model: str, corpus: Path) -> None:
        tokenizer = AutoTokenizer.from_pretrained(model)
        self._engine = TorchEngine(AutoModelForCausalLM.from_pretrained(model, dtype="float32"))
        text = corpus.read_text(encoding="utf-8")[:_CORPUS_CHARACTERS]
        self._corpus = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        self._tokens = len(tokenizer)
        self._alphabet = Alphabet(np.setdiff1d(range(self._tokens), tokenizer.all_special_ids))

    def plant(self, k: int, rng: np.random.Generator) -> pl.DataFrame:
        """Draw a state. Its targets are the tokens that some prompt gave, the rarest first.

        The prompts are all there are at k = 1, and otherwise a few thousand random ones.
        """
        start = int(rng.integers(len(self._corpus) - STATE_TOKENS))
        state, ids = tuple(self._corpus[start : start + STATE_TOKENS]), self._alphabet.ids
        prompts = ids[:, None] if k == 1 else rng.choice(ids, (_RANDOM_PROMPTS, k))
        said = np.concatenate(list(self._find_leaders(state, prompts)))
        targets = np.column_stack(np.unique(said, return_index=True, return_counts=True))
        rows = [
            (state, [target], prompts[first].tolist(), count)
            for target, first, count in rng.permutation(targets).tolist()
            if self._needs(state, target, tuple(prompts[first].tolist()))
        ]
        return pl.DataFrame(rows, _SCHEMA, orient="row").sort("witnesses", maintain_order=True)

    def _find_leaders(self, state: Tokens, prompts: Ids) -> Iterator[Ids]:
        problem = Problem((), state, (0,), self._alphabet)
        for start in range(0, len(prompts), _BATCH):
            yield self._engine.score([(problem, prompts[start : start + _BATCH])])[0].leader

    def _needs(self, state: Tokens, target: int, witness: Tokens) -> bool:
        """Whether the model clearly says the target with this prompt, and not without one."""
        problem = Problem((), state, (target,), self._alphabet)
        prompted, alone = self._engine.replay([(problem, witness), (problem, ())])
        return target < self._tokens and prompted.margin > _LEAST_MARGIN and not alone.holds
