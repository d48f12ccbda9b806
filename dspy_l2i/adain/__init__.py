"""AdaIn: instructions induced from groups of examples, and routed per input."""
