"""Pretraining: cross-entropy on every token of documents that are joined and cut into rows."""

from typing import Any

from ulysft.tasks.sft import Sft


class Pretrain(Sft):
    title = "pretraining"
    record_formats = "documents"
    cuts_documents = True
    learns_to_stop = False

    def describe_data(self, examples: int, records: int) -> tuple[int, str]:
        return examples, "document"

    def mock_record(self, ids: Any, answer_tokens: int) -> dict[str, Any]:
        return {"input_ids": ids}

    def supervised_share(self, marker: str | None) -> float:
        return 1.0
