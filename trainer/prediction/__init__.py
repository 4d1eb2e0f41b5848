"""Runs a trained model on raw text, through one predictor for each task."""
