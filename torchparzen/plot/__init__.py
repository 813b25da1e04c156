"""Pictures of estimates. Each function draws on Matplotlib axes and returns them."""

from torchparzen._extras import needs_extra

with needs_extra("plot"):
    from torchparzen.plot._density import density
    from torchparzen.plot._learning import bandwidth_curve, history
    from torchparzen.plot._regions import decision_regions

__all__ = ["bandwidth_curve", "decision_regions", "density", "history"]
