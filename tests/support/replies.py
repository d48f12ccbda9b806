"""Writer replies that are not usable as instructions, each with its rejection reason."""

from dspy_l2i.proposal.parsing import Reply

UNUSABLE_REPLIES = [
    (Reply("  "), "empty"),
    (Reply("```\n```"), "empty"),
    (Reply("Write the plural of", is_complete=False), "cut off"),
    (Reply("For each input, do the following:"), "cut off"),
    (Reply("<think>Perhaps the plural is expected"), "unclosed thought"),
    (Reply("Write the word and the word and the word and the word and the word and the word."), "repetitive"),
    (Reply("I'm sorry, but I can't help with that."), "refusal"),
]
