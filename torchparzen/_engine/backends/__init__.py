"""How pairs are summed."""
