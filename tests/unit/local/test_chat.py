"""Chat encoding: the end of a turn, and the independence of the tokens from commands and the date."""

import dspy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from dspy_l2i import LocalLM
from dspy_l2i.aio.likelihood import compute_label_likelihood
from dspy_l2i.local.chat import ChatEncoder
from dspy_l2i.proposal.dataset import Exemplar
from tests.support.tiny_model import CHAT_TEMPLATE, save_tiny_model

COMMAND_TEMPLATE = (  # as in SmolLM3
    "{{ 'thinking' if '/think' in messages[0].content else 'direct' }} {{ strftime_now('%Y-%m-%d') }}"
    "{% for m in messages %}[{{ m.content.replace('/think', '') | trim }}]{% endfor %}"
)


@pytest.fixture(scope="module")
def render_prompt(random_model):
    """Return a function from a message to the text that is tokenized under `COMMAND_TEMPLATE`."""
    tokenizer = AutoTokenizer.from_pretrained(random_model)
    tokenizer.chat_template, tokenizer.encode = COMMAND_TEMPLATE, lambda text, **options: text
    encoder = ChatEncoder(tokenizer)
    return lambda content: "".join(encoder.encode_chat([{"role": "system", "content": content}]))


@given(st.lists(st.sampled_from(["/think", " ", "\n", "a", "\\1", "{{ x }}", "@@message0@@", "@@message7@@"])))
def test_message_is_inserted_verbatim_under_a_fixed_date(render_prompt, parts):
    content = "".join(parts)
    assert render_prompt(content) == f"direct 2026-01-01[{content.strip()}]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, "<end>"),
        ("{% for m in messages %}{{ m.content }}<system>\n{% endfor %}{{ eos_token }}", "<system>"),  # as in Phi
        ("{% for m in messages %}{{ m.content }}\nwords{% endfor %}", "<end>"),
        (None, "<end>"),
    ],
)
def test_end_of_turn_is_the_control_token_after_a_reply_or_else_eos(random_model, template, expected):
    tokenizer = AutoTokenizer.from_pretrained(random_model)
    tokenizer.chat_template = template
    assert ChatEncoder(tokenizer).end_of_turn_id == tokenizer.convert_tokens_to_ids(expected)


def test_reply_and_likelihoods_end_at_an_end_of_turn_that_is_not_eos(tmp_path):
    directory = save_tiny_model(tmp_path, writes_instructions=True)
    tokenizer = AutoTokenizer.from_pretrained(directory, eos_token="<system>")
    tokenizer.save_pretrained(directory)
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {tokenizer.eos_token_id}}}')
    lm = LocalLM(directory, cache=False)
    (reply,) = lm("hello")
    assert len(reply.split()) == 3
    prompt = dspy.adapters.Prompt((dspy.lm15.Message.user("hello"),))
    assert lm.engine.compute_log_likelihoods([(prompt, reply)])[0] > -5  # EOS has a log-probability below -15
    assert compute_label_likelihood(lm.engine.batcher.decoder, "copy", [Exemplar({"x": "words"}, {"y": reply})]) > -5
