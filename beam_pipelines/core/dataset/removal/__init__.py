"""Takes posts out of a dataset, and keeps them from coming back."""
