"""The input pipeline: from a dataset's records to each replica's batches."""
