"""The Triton back end."""
