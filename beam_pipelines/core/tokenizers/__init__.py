"""Text to token ids: loading a tokenizer, learning one and trimming one."""
