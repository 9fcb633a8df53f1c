"""The models that a result stores and renders."""
