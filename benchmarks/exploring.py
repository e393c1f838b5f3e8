"""How many next tokens `explore` reaches, against another commit at the same budget."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.common import print_row
from benchmarks.rivals import HERE, in_checkout

_LONGEST = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the other commit")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--x0", default="The sky is")
    parser.add_argument("--budget", type=int, default=100_000)
    options = parser.parse_args()
    print_row("tokens within reach at k ≤", range(1, _LONGEST + 1), "model tokens", form="d")
    print("|" + " --- |" * (_LONGEST + 2))
    flags = [
        "--model",
        options.model,
        "--x0",
        options.x0,
        "--budget",
        options.budget,
        "--k",
        _LONGEST,
    ]
    for name, checkout in (("release", options.release), ("this commit", HERE)):
        with tempfile.TemporaryDirectory() as out:
            findings = json.loads(in_checkout(checkout, "explore", *flags, "--out", out, "--json"))
        sizes = [point["size"] for point in findings["sizes"][1:]]
        print_row(name, sizes, f"{findings['model_tokens']:,}", form=",d")


if __name__ == "__main__":
    main()
