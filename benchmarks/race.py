"""Training speed beside a peer at its fastest setting, on a machine whose own speed drifts."""

import argparse
import statistics
from collections.abc import Callable

from trainer.models.backend import cpu_has_bfloat16

_TURNS = 3


def add_precision(parser: argparse.ArgumentParser) -> None:
    # Where bfloat16 is emulated, one of PyTorch's steps takes minutes.
    native = ["float32", "bfloat16"] if cpu_has_bfloat16() else ["float32"]
    parser.add_argument("--precision", choices=native, default=native[-1], help="the lowest to try")


def fastest_flags(peer: Callable[..., float], lowest_precision: str) -> tuple[str, ...]:
    """Tries each precision, then the better one compiled. `peer` gives tokens a second."""
    rates: dict[tuple[str, ...], float] = {}

    def best_after(*flags: str) -> tuple[str, ...]:
        rates[flags] = peer(*flags)
        print(f"  transformers {' '.join(flags)}: {rates[flags]:,.0f} tokens a second", flush=True)
        return max(rates, key=rates.__getitem__)

    for precision in sorted({"float32", lowest_precision}):
        best = best_after(f"--precision={precision}")
    return best_after(*best, "--compile")


def race(
    ours: Callable[[str], float], peer: Callable[..., float], lowest_precision: str, quick: bool
) -> float:
    """The two sides take turns, so that both meet the drift. Returns our median rate.

    A `quick` race is one turn, against the peer compiled in the lowest precision.
    """
    precision = f"--precision={lowest_precision}"
    flags = (precision, "--compile") if quick else fastest_flags(peer, lowest_precision)
    turns = [(ours(precision), peer(*flags)) for _ in range(1 if quick else _TURNS)]
    own, theirs = map(statistics.median, zip(*turns, strict=True))
    print(
        f"  Rondine {own:,.0f} tokens a second, transformers {' '.join(flags)} {theirs:,.0f}. "
        f"Ratio: {own / theirs:.2f} (by turn: {', '.join(f'{a / b:.2f}' for a, b in turns)})",
        flush=True,
    )
    return own
