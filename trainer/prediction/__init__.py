"""Using a trained model on raw text."""
