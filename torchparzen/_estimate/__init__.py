"""The estimate: its data, and the Parzen formula in `estimate`."""
