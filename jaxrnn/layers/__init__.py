"""Layers: frozen descriptions of networks, and the functions that run them."""
