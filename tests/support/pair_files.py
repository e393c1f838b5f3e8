"""A few awkward pairs, and ways to save them and read them back."""

import csv
import io

from sweeper.config.job import Job, Pairs
from sweeper.data.reader import read_pairs_file
from sweeper.model.template import Template
from tests.support.vocabularies import vocabulary

ROWS = [
    ("Un café, s'il", " vous"),
    ('He said; "NA', "NA"),
    ("a\nb", "null"),
    ("Agent", "007"),
    ("=1+1", " "),
]


def read(path, **keys):
    """Each row's ids. The reader leaves a text target as it is, so that is encoded here."""
    rows, _ = read_pairs_file(Pairs(file=str(path), **keys), Template(Job(), vocabulary()))
    return [
        (state, target if is_ids else list(vocabulary().encode(text)))
        for state, target, text, is_ids in rows["x0_ids", "y_ids", "y", "y_is_ids"].rows()
    ]


def expected():
    return [tuple(list(vocabulary().encode(text)) for text in row) for row in ROWS]


def delimited(header=("x0", "y"), rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()
