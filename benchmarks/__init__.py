"""Benchmarks: `quality` compares optimizers, `performance` measures speed, and `datasets` supplies the tasks."""

import os

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
