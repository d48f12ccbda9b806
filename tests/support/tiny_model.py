"""A two-layer chat model that is small enough to train in a test."""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BertConfig, BertModel, PreTrainedTokenizerFast

from dspy_l2i.local.decoder import Decoder
from dspy_l2i.local.loading import load_model

VERBS = ["reverse", "double", "shout", "copy", "sort"]
NOUNS = ["words", "texts", "letters", "entries", "values"]
ADVERBS = ["exactly", "plainly", "briefly", "carefully", "quickly"]
WORDS = [*VERBS, *NOUNS, *ADVERBS]
SPECIAL_TOKENS = ["<end>", "<unk>", "<user>", "<assistant>", "<system>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
MODEL_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
EXCLUDED_LOGIT = -16.0  # AIO's logit noise has a standard deviation of at most 1.6 by default
LOGIT_STEP = 0.15  # between alternative words: larger than rounding errors, smaller than AIO's logit noise


def save_tiny_model(directory, model_type="llama", seed=0, *, writes_instructions=False, **overrides):
    """Save a model with random weights, and return its directory as a string.

    With `writes_instructions`, it replies to every prompt with "reverse", a noun and an adverb, for every `seed`.
    """
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.Sequence([decoders.Replace(Regex("^"), " "), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", unk_token="<unk>", extra_special_tokens=SPECIAL_TOKENS[2:]
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    settings = (
        MODEL_SIZES
        | {"tie_word_embeddings": False}
        | {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 1024}
        | overrides
    )
    tokens = {"vocab_size": len(vocabulary), "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 1}
    config = AutoConfig.for_model(
        model_type, initializer_range=0.02 if writes_instructions else 0.25, **tokens, **settings
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config)
        if writes_instructions:
            _set_instruction_weights(model, vocabulary)
    model.to(torch.bfloat16).save_pretrained(directory)
    return str(directory)


@torch.no_grad()
def _set_instruction_weights(model, vocabulary):
    """Set the embeddings and the output layer to a bigram model, so that no reply depends on a training outcome.

    Hidden dimension i encodes that the last token is in `transitions[i]`. The layers keep their small random weights
    and reach the logits through the remaining dimensions, so LoRA training and weight perturbations have an effect.
    """
    transitions = [(SPECIAL_TOKENS, ["reverse"]), (VERBS, NOUNS), (NOUNS, ADVERBS), (ADVERBS, ["<end>"])]
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    normalized_length = model.config.hidden_size**0.5
    embeddings.zero_()
    head.normal_(std=0.1)
    for dimension, (last_tokens, next_tokens) in enumerate(transitions):
        embeddings[[vocabulary[token] for token in last_tokens], dimension] = 1
        head[:, dimension] = EXCLUDED_LOGIT / normalized_length
        for rank, token in enumerate(next_tokens):
            head[vocabulary[token], dimension] = -rank * LOGIT_STEP / normalized_length


def load_decoder(directory, **options):
    loaded = load_model(directory, **{"device": "cpu", "dtype": "float32"} | options)
    return Decoder(loaded.model, loaded.tokenizer)


def generate_reference(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def save_tiny_encoder(directory, tiny_model, seed):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model, pad_token="<end>", cls_token="<user>", sep_token="<end>")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
