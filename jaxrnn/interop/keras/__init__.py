"""Keras 3's layers, models and `.keras` files."""

from jaxrnn.interop.keras.reading import from_keras

__all__ = ["from_keras"]
