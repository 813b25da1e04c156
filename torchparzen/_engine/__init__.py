"""The one reduction behind the library: plain tensors in, plain tensors out."""
