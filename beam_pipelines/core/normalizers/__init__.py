"""The normalization profiles: social, light and alberto. `normalizer.py` is the way in.

This folder is closed. A Hugging Face export carries a copy of its modules, so that it runs the very
code that training ran, on a machine without Rondine. That sets three rules:

- Modules import only the standard library, NumPy, regex and each other. `tokenization_rondine.py`,
  which only an export runs, also imports tokenizers and transformers.
- They import each other as `from .module import name`, the only form that transformers follows
  when it gathers a model's code.
- Only `patterns.py` imports ekphrasis. An export gets that module's values instead of its code.

What needs more lies outside: `core/lexicons.py` builds a lexicon, and `core/batch_normalizers.py`
speeds up the profiles with Arrow.
"""
