"""Tokenization of chats with a model's own template."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

Chat = Sequence[dict[str, str]]
ZERO_WIDTH_SPACE = "\u200b"
TEMPLATE_DATE = datetime(2026, 1, 1)  # templates that insert today's date would make a reply depend on the day
_DATE_CALL_PATTERN = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")  # a template cannot be passed a function
_PLACEHOLDER = "@@message{}@@"
_PLACEHOLDER_PATTERN = re.compile(_PLACEHOLDER.format(r"(\d+)"))


class ChatEncoder:
    """The tokens of a chat depend only on its messages, and no message can act as a control token or a command."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.end_of_turn_id = self._find_end_of_turn_id()
        controls = [
            token.content
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token_id == self.end_of_turn_id
        ]
        self._control_pattern = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(self._escape_controls(text), add_special_tokens=False))

    def encode_chat(self, chat: Chat) -> list[int]:
        """Return the prompt tokens, with thinking disabled. A final assistant message is continued."""
        messages = [{**message, "content": self._escape_controls(message["content"])} for message in chat]
        prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
        if not self._tokenizer.chat_template:
            return list(self._tokenizer.encode("\n\n".join(message["content"] for message in messages) + prefill))
        try:
            text = self._render_prompt(messages)
        except TemplateError:  # some templates have no system role
            if messages[0]["role"] != "system":
                raise
            system, first, *rest = messages
            text = self._render_prompt([{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest])
        return list(self._tokenizer.encode(text + prefill, add_special_tokens=False))

    def _render_prompt(self, messages: Chat) -> str:
        """Render placeholders and then substitute the contents, since templates parse commands such as "/think".

        A content's outer whitespace stays visible to the template, which may trim it.
        """
        contents = [message["content"].strip() for message in messages]
        masked = [
            {**message, "content": message["content"].replace(content, _PLACEHOLDER.format(index))}
            if content
            else message
            for index, (message, content) in enumerate(zip(messages, contents, strict=True))
        ]
        text = self._apply_template(masked, add_generation_prompt=True)
        if text.rstrip().endswith("<think>"):  # templates that always open a <think> block
            text += "\n</think>\n\n"
        return _PLACEHOLDER_PATTERN.sub(lambda match: contents[int(match[1])], text)

    def _apply_template(self, messages: Chat, *, add_generation_prompt: bool) -> str:
        template = _DATE_CALL_PATTERN.sub(
            lambda match: repr(TEMPLATE_DATE.strftime(match[2])), self._tokenizer.get_chat_template()
        )
        options = {"add_generation_prompt": add_generation_prompt, "enable_thinking": False}
        return str(self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    def _find_end_of_turn_id(self) -> int:
        """Return the token that the template puts after a reply. In Gemma and Phi it is not `eos_token_id`."""
        tokenizer, reply = self._tokenizer, _PLACEHOLDER.format(1)
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": _PLACEHOLDER.format(0)}, {"role": "assistant", "content": reply}]
            suffix = self._apply_template(chat, add_generation_prompt=False).partition(reply)[2].lstrip()
            for token_id, token in tokenizer.added_tokens_decoder.items():
                if suffix.startswith(token.content):
                    return int(token_id)
        return int(tokenizer.eos_token_id)

    def _escape_controls(self, text: str) -> str:
        """Break up anything in `text` that the tokenizer would read as a control token, such as an end of turn."""
        return self._control_pattern.sub(lambda match: match[0][0] + ZERO_WIDTH_SPACE + match[0][1:], text)
