"""Flags as dataclasses, and the settings and preprocessing that they decide."""
