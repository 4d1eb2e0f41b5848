"""The normalization profiles: social, light and alberto."""
