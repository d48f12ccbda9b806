"""Metered LM calls: interception, budget, retries, the response store and threads."""
