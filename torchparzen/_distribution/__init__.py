"""The estimate as a `torch.distributions.Distribution`."""
