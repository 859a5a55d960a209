"""Conversations and chat templates. Read `turns` first."""
