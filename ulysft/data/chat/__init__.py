"""Turns a conversation into text, and finds the spans of that text which are learned.

The rule is that each assistant turn is learned once, after exactly the context that inference would give it. A
conversation passes through these stages:

1. `adapters/` reads a record's messages, in whichever format they are written, into a list of `Turn`s. That is the one
   conversation model, which `conversation.py` defines.
2. `template_messages.py` turns each `Turn` into the message that this model's chat template expects. `template.py`
   knows what it expects, from rendering probe conversations with `renderer.py`. `thinking.py` knows the thinking tags.
3. `templated_conversation.py` renders one assistant turn as a context and a target, and checks that nothing was lost.
4. `examples.py` joins the rendered turns into as few `RawTextExample`s as can hold them. Read it first.

Rendering every turn takes quadratic time, so `examples.py` first tries three shortcuts that give the same result:
`plain_conversations.py`, `single_rendering.py` and `long_conversations.py`.

The package `tokenization` then turns the spans of characters into labels.
"""
