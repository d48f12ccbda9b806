"""Vectors of texts from the engineer's token embeddings, and an order of the examples that covers their clusters."""

from collections.abc import Sequence

import numpy as np
import torch

from dspy_l2i.local.decoder import Decoder

MAX_TEXT_CHARS = 1000
MAX_ORDERED_EXAMPLES = 200  # a longer random prefix covers every cluster


@torch.no_grad()
def embed_texts(decoder: Decoder, texts: Sequence[str]) -> np.ndarray:
    """Return unit vectors: the mean token embedding of each text, less the mean over `texts`. No layer is run."""
    embedding = decoder.model.get_input_embeddings()
    token_lists = (decoder.encode(f" {text[:MAX_TEXT_CHARS]}") or [decoder.end_of_turn_id] for text in texts)
    means = [embedding(torch.tensor(tokens, device=embedding.weight.device)).float().mean(0) for tokens in token_lists]
    vectors = torch.stack(means).cpu()
    return torch.nn.functional.normalize(vectors - vectors.mean(0)).numpy()


def order_by_coverage(vectors: np.ndarray, paid_count: int) -> list[int]:
    """Return all indices, so that the mean of each prefix is near the mean of `vectors` (kernel herding).

    The first `paid_count` examples stay first, because their baseline rollouts are paid for.
    """
    leading = vectors[:MAX_ORDERED_EXAMPLES]
    similarity, order = leading @ leading.T, list[int]()
    mean_similarity = similarity.mean(axis=1)
    for count in range(len(leading)):
        gains = (mean_similarity - similarity[:, order].sum(axis=1) / (count + 1)).round(5)
        gains[order] = -np.inf
        order.append(int(gains[: paid_count if count < paid_count else None].argmax()))
    return [*order, *range(len(leading), len(vectors))]
