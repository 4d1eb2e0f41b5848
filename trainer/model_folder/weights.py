"""TEMPORARY: these names have moved to trainer.families.weights."""

from trainer.families.weights import TOKEN_TABLE, Arrays

__all__ = ["TOKEN_TABLE", "Arrays"]
