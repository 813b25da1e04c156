"""Which pairs are summed."""
