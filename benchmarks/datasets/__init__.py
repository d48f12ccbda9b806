"""Download the benchmark suites, and convert each task to one file, OUT/<suite>/<task>.json:

    {"name", "suite", "metric", "source": {"repo", "path", "commit"}, "licence", "credit",
     "reference_instructions": [str], "train": [{"input": str, "outputs": [str]}], "test": [...]}

`outputs` lists the acceptable answers, the one to show in a demonstration first. Some tasks add `labels`, `slots`,
`notes`, `start_instruction` or BIG-bench's `canary`. No input is repeated, and a task has at most 400 train and 300
test examples. Where upstream has no split we make one, so scores can't be compared directly with published ones.

The data is under its makers' licences, which each file names. Some forbid commercial use.
"""
