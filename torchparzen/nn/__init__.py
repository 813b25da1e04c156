"""Modules: they own tensors, and evaluate an estimate of them at each call."""

from torchparzen.nn.classifier import ParzenClassifier
from torchparzen.nn.density import ParzenDensity

__all__ = ["ParzenClassifier", "ParzenDensity"]
