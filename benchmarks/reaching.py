"""The seconds of a single `sweeper reach`, start-up included, against another commit."""

import json
import time
from pathlib import Path
from statistics import fmean, median

from benchmarks.common import mean_k, print_row, published_rows, table_parser
from benchmarks.rivals import HERE, in_checkout


def main() -> None:
    parser = table_parser(__doc__, rows=8)
    parser.add_argument("release", type=Path, help="a checkout of the other commit")
    options = parser.parse_args()
    checkouts = {"release": options.release, "this commit": HERE}
    results: dict[str, list[tuple[float, int, int | None]]] = {name: [] for name in checkouts}
    for x0, y in published_rows(options.table, options.rows, options.seed)["x0", "y"].rows():
        for name, checkout in checkouts.items():  # in turns, as a machine's speed wanders
            flags, started = ("--model", options.model, f"--x0={x0}", f"--y={y}"), time.monotonic()
            outcome = json.loads(in_checkout(checkout, "reach", *flags, "--json"))
            results[name].append(
                (time.monotonic() - started, outcome["model_tokens"], outcome["k"])
            )
    print_row("", (), "median seconds", "mean seconds", "mean model tokens", "mean k")
    print("|" + " --- |" * 5)
    for name, reaches in results.items():
        seconds, tokens, ks = zip(*reaches, strict=True)
        times = (median(seconds), fmean(seconds))
        print_row(name, times, f"{fmean(tokens):,.0f}", f"{mean_k(ks):.2f}")


if __name__ == "__main__":
    main()
