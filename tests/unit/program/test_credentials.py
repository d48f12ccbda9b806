"""Removal of credentials from saved programs."""

import dspy

from dspy_l2i.program.saving import install_safe_saving
from tests.support import fakes


def test_nested_credentials_are_not_saved(tmp_path):
    program = fakes.make_program()
    body = {"api_key": "hunter2secret", "sort": {"key": "price"}}
    program.lm = dspy.LM("openai/x", api_base="http://bob:hunter2secret@127.0.0.1:9/v1", extra_body=body)
    install_safe_saving(program).save(tmp_path / "x.json")
    saved = (tmp_path / "x.json").read_text()
    assert "hunter2secret" not in saved
    assert "price" in saved
