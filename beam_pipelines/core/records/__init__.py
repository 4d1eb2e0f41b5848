"""Training records: their schema, packing and masking, and the TFRecord files' bytes."""
