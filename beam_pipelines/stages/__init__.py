"""The Beam transforms of which rondine-prepare's stages are made. The work itself is in core/."""
