"""The models that the published figures were measured with."""

TASK_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
WRITER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
