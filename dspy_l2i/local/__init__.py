"""In-process transformers models. Only `adapter` can be imported without loading torch or transformers."""
