"""AIO: an instruction engineer trained with Thompson-sampling zeroth-order gradients (TS-ZO)."""
