"""Reads the chat formats that datasets are published in into the one conversation model, a list of `Turn`s.

A record does not declare its format, and many mix several. So each feature is recognized by its own keys:

    Format     Feature                                            Where it is read
    ---------  -------------------------------------------------  ---------------------------------------------
    OpenAI     `role` and `content`                               messages.read_turns
               `tool_calls`, `function_call`, `tool_call_id`      messages._read_other_keys, tool_calls.read_calls
               `text` parts                                       content_parts._read_text_part
               the older `functions`                              tool_calls.as_openai_tool
    ShareGPT   `from` and `value`, the roles `human` and `gpt`    messages._ROLES, messages._append_message
               the role `function_call`, whose text is a call     tool_calls.read_sharegpt_calls
    Anthropic  `thinking`, `tool_use` and `tool_result` parts     content_parts.read_content
               tools with an `input_schema`, as MCP has too       tool_calls.as_openai_tool
    Gemini     `parts`, and the role `model`                      messages._ROLES, content_parts.CONTENT_KEYS
               parts with `thought: true`                         content_parts._read_text_part
    Gemma 4    `tool_responses` inside the assistant's turn       tool_calls.read_gemma4_results
    Alpaca     `history`, as pairs of a question and its answer   messages.read_history
    Firefly    items that hold a question and its answer          messages._split_paired_turns
    SWE-agent  a `thought` that repeats a part of the content     messages._drop_thinking_that_is_in_text

These formats spread a turn over several items, or put it into the text, so each has an adapter of its own:

    responses.py    the items of OpenAI's Responses API
    harmony.py      the channels of gpt-oss
    hermes.py       <tools>, <tool_call> and <tool_response> tags
    event_logs.py   an agent's log, with one event on each line

`loss_flags.py` has the keys with which various trainers keep a turn from being learned. Only `hermes.py` depends on
the chat template.
"""
