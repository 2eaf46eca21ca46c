"""Layers and whole models. Unlike the rest of the package, these modules import torch."""
