"""Certificates that one attention head cannot produce an output. See docs/theory.md."""

from bounds.exact import Controls, certify
from bounds.heads import FirstLayer
from bounds.theorems import Certificate, Row, orthogonal_test, plain_row, split_output, theorem_one

__all__ = [
    "Certificate",
    "Controls",
    "FirstLayer",
    "Row",
    "certify",
    "orthogonal_test",
    "plain_row",
    "split_output",
    "theorem_one",
]
