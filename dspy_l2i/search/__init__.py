"""The compile flow that both optimizers share."""
