"""Real models' vocabularies, each loaded once."""

from functools import cache

import transformers

from sweeper.config.job import Job
from sweeper.core.constraints import Pair
from sweeper.model.prompt_limits import make_constraints
from sweeper.model.template import Template
from sweeper.model.vocabulary import Vocabulary
from tests.support import models


def vocabulary(name=models.GPT2):
    return _load_vocabulary(name)


@cache
def _load_vocabulary(name):
    return Vocabulary(transformers.AutoTokenizer.from_pretrained(name), 10**6)


def constraints_of(job, words):
    return make_constraints(job, Template(job, words))


def allowed_texts(target=" cat", **prompt):
    words = vocabulary(models.GPT2)
    problem = constraints_of(Job(prompt=prompt), words).problem(Pair((1,), words.encode(target)))
    return {words.texts[token] for token in problem.allowed().tolist()}
