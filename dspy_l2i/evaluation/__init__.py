"""Running programs on examples, and comparing their scores."""
