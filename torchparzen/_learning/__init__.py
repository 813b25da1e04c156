"""Learning a bandwidth by maximising the held-out log-likelihood."""
