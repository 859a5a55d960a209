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

`loss_flags.py` has the keys with which various trainers keep a turn from being learned. Nothing here depends on the
chat template.
"""
