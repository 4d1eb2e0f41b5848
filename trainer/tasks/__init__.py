"""What a model learns: each objective turns records into features, and features into a loss."""
