"""Copies a module, and those of ours that it imports, so that they run without Rondine.

An export so has the very code that training ran, and there is no second normalizer to keep in step.
"""

import ast
import importlib.metadata
import importlib.util
import sys
import warnings
from pathlib import Path

_PRESENT = {*sys.stdlib_module_names, "numpy", "regex", "tokenizers", "transformers"}
_TEXT = "beam_pipelines.core.normalizers"
_COPIED = (
    _TEXT,
    "beam_pipelines.core.base.hashing",
    "beam_pipelines.core.base.sequences",
    "beam_pipelines.errors",
)
_FOR_BATCHES = f"{_TEXT}.distinct_words"  # It needs Arrow; one text does not.
_EKPHRASIS = "rondine_ekphrasis"


def bundled(module: str, name: str) -> dict[str, bytes]:
    """Python files, by name. That of `module` is called `name`."""
    files, waiting = {f"{_EKPHRASIS}.py": _ekphrasis_tables()}, [(module, name)]
    while waiting:
        module, name = waiting.pop()
        if f"{name}.py" not in files:
            files[f"{name}.py"], needed = _copy(module)
            waiting += needed
    return {name: source.encode() for name, source in files.items()}


def _copy(module: str) -> tuple[str, list[tuple[str, str]]]:
    """Its source with other imports, and each module that those call for, with its new name."""
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    lines = Path(spec.origin).read_text("utf-8").split("\n")
    tree, needed = ast.parse("\n".join(lines)), []
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: -node.lineno):
        source = str(node.module) if isinstance(node, ast.ImportFrom) else node.names[0].name
        names = ", ".join(map(ast.unparse, node.names))
        if source.partition(".")[0] in _PRESENT:
            continue
        if source.startswith("ekphrasis."):
            line = f"from .{_EKPHRASIS} import {names}"
        elif source == _TEXT:  # Whole modules. transformers finds them only by the first form.
            needed += [(f"{source}.{each.name}", f"rondine_{each.name}") for each in node.names]
            line = f"\n{' ' * node.col_offset}".join(
                each
                for x in node.names
                for each in (
                    f"from .rondine_{x.name} import __name__ as _",
                    f"from . import rondine_{x.name} as {x.asname or x.name}",
                )
            )
        elif source.startswith(_COPIED) and source != _FOR_BATCHES:
            needed.append((source, name := f"rondine_{source.rpartition('.')[2]}"))
            line = f"from .{name} import {names}"
        else:
            line = f"pass  # Normalizing one text does not need {names}."
        lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + line]
    # After the docstring, for annotations that name what has been left out.
    lines.insert(tree.body[0].end_lineno or 0, "\nfrom __future__ import annotations")
    return "\n".join(lines), needed


def _ekphrasis_tables() -> str:
    """ekphrasis installs much that its patterns do not need."""
    from ekphrasis.classes.exmanager import ExManager
    from ekphrasis.classes.tokenizer import SocialTokenizer
    from ekphrasis.dicts.emoticons import emoticons

    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        pattern = SocialTokenizer().tok.pattern
    licence = importlib.metadata.distribution("ekphrasis").read_text("LICENCE")
    return f'''\
"""The patterns and emoticons of ekphrasis.

{licence}
"""

from types import SimpleNamespace

emoticons = {emoticons!a}
ExManager = SimpleNamespace(expressions={ExManager.expressions!a})


class SocialTokenizer:
    tok = SimpleNamespace(pattern={pattern!a})
'''
