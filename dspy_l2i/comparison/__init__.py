"""`compare`: the score, cost and latency of programs under several LMs."""
