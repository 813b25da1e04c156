"""The bandwidth: its value, the rules that choose it, and its parameters."""
