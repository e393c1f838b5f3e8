"""`prompt.forbid_text` in token ids."""

from collections.abc import Sequence

import numpy as np

from sweeper.core.problem import Tokens
from sweeper.core.spelling import BROKEN, places, spells
from sweeper.model.vocabulary import Vocabulary


class SpeltTargets:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        folded = [text.casefold() + "\0" for text in vocabulary.texts.values()]
        self._all_tokens, self._ends = "".join(folded), np.cumsum([len(one) for one in folded])

    def tokens(self, target: Tokens) -> Tokens:
        if BROKEN in (text := self._vocabulary.decode(target)) or "\0" in text:
            return target
        found = np.searchsorted(self._ends, list(places(self._all_tokens, text)), side="right")
        return tuple(self._vocabulary.ids[np.unique(found)].tolist())

    def is_broken_by(self, prompt: Tokens, targets: Sequence[Tokens]) -> bool:
        text, *wanted = self._vocabulary.decode_all([prompt, *targets])
        return spells(text, wanted)
