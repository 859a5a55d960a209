"""The `data` section of the settings, and the settings that one source of data may have for itself.

As in `schema.py`, the docstrings are Markdown, from which docs/reference/settings.md is generated.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, SerializerFunctionWrapHandler, Tag, model_serializer

from ulysft.config import setting_types as types
from ulysft.config.section import Section
from ulysft.config.setting_types import Count, OptionalPath, Proportion, ReadAs, Text

# The fields of a record that the record formats read. `data.columns` maps a file's own names to these.
RECORD_FIELDS = (
    *("text", "prompt", "completion", "context", "question", "answer", "qa", "instruction", "input", "output"),
    *("messages", "conversations", "system", "tools", "chat_template_kwargs", "chosen", "rejected", "split"),
    *("query", "answers", "response", "qas", "conversation", "history", "system_prompt", "functions"),
    "reasoning_content",
    *("input_ids", "token_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"),
)

ID_FIELD = "id"  # No format reads this field. It is copied to the record's lines in result files.

SOURCE_SETTINGS = ("data.train", "data.eval")

Weight = Annotated[float, Field(gt=0, le=1000)]
DocumentMode = Literal["auto", "files", "repository"]


class Source(Section):
    """An entry of `data.train` or `data.eval` may be a mapping with the keys below, in place of a plain path.

    Where the mapping leaves a key out, the `data` setting of the same name applies. See
    [Loading your data](../guides/data.md#give-each-source-its-own-settings).
    """

    path: types.PathText
    """Where the source is: a file, a glob, a folder, a URL or a dataset's Hub id. This key is required."""

    weight: Weight | None = None
    """The number of passes over this source in an epoch, such as 2 or 0.25. It is only for `data.train`, and takes the
    place of `data.weights`.
    """

    name: types.SetName | None = None
    """A name under which this source's metrics are also reported by themselves: `long` gives `eval_long_loss`, for
    example. It is only for `data.eval`. Sources with the same name form one evaluation set. See
    [Evaluation](../guides/evaluation.md#named-evaluation-sets).
    """

    columns: dict[str, str] = {}
    """Entries that are added to `data.columns` for this source, or that replace those for the same field."""

    ignore_fields: types.NameList = []
    """Fields that are ignored in this source, besides those in `data.ignore_fields`."""

    transform: types.FunctionName | None = None
    """Replaces `data.transform` for this source. `null` turns the transform off."""

    encoding: types.Encoding | None = None
    """Replaces `data.encoding` for this source."""

    documents: DocumentMode = "auto"
    """Replaces `data.documents` for this source."""

    marker: Text | None = None
    """Replaces `data.marker` for this source. `null` trains on the entire `text` of each record."""

    prompt_marker: Text | None = None
    """Replaces `data.prompt_marker` for this source."""

    @model_serializer(mode="wrap")
    def _write_only_given_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the keys that were not given, because a default such as `marker: null` would replace a setting."""
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


def _form_of(value: Any) -> str:
    """Say how sources are written, so that a mistake is reported for that form alone."""
    if isinstance(value, list | tuple):
        return "list"
    return "mapping" if isinstance(value, dict | Source) else "text"


def _form_of_entry(value: Any) -> str:
    return "mapping" if _form_of(value) == "mapping" else "text"


_Path = Annotated[Text, Tag("text")]
_Mapping = Annotated[Source, Tag("mapping")]
_Entries = Annotated[list[Annotated[_Path | _Mapping, Discriminator(_form_of_entry)]], Tag("list")]
DataSources = Annotated[Annotated[_Path | _Mapping | _Entries, Discriminator(_form_of)] | None, ReadAs.PATH]


class DataSettings(Section):
    """The `data` section says where the records are, how they become examples, and how examples are packed into rows.

    See [Loading your data](../guides/data.md).
    """

    train: DataSources = None
    """The training data: a file, a glob, a folder, a URL, a dataset's Hub id, or a list of these. An entry may also be
    a mapping with [its own settings](#sources). See [Data sources](data-sources.md).
    """

    weights: list[Weight] | None = None
    """One number for each entry of `data.train`, which is the number of passes over that entry in an epoch. For
    example, `[2, 0.25]` reads the first entry twice and a quarter of the second. `null` reads each entry once. To write
    each weight beside its source instead, use the key [`weight`](#sources).
    """

    eval: DataSources = None
    """The evaluation data, in any form that `data.train` accepts. Examples that also occur in the training data are
    left out of training, unless `data.eval` is exactly the training source. Set either this or `data.eval_fraction`.
    """

    eval_fraction: Proportion = 0.0
    """The fraction of the training data to hold out for evaluation, such as 0.05. All records about one document stay
    on the same side of the split. A fraction of 0 holds out nothing.
    """

    columns: Annotated[dict[str, str], ReadAs.VERBATIM] = {}
    """Maps a field that ulysft or your task reads to the name of that field in your data. For example,
    `data.columns.context=passage` reads the document from a field called `passage`. A dotted path reaches into a
    nested field, as in `extra_info.answer` or `choices.0.text`. See [Record formats](record-formats.md).
    """

    transform: Annotated[types.FunctionName | None, ReadAs.VERBATIM] = None
    """Your Python function, as `file.py:function` or `module:function`, through which each record passes first. It
    takes a record as a dict, and returns a record, a list of records, or `None` to leave the record out. See
    [Loading your data](../guides/data.md#change-or-filter-records-with-a-transform).
    """

    documents: DocumentMode = "auto"
    """Whether files are read as documents, whatever their extensions. `files` makes a document of each text file, and
    `repository` joins the text files of a folder into one long document, each under its path. `auto` chooses each
    file's reader by its extension. Under `task=pretrain`, `auto` works like `files` for a folder that holds no JSON,
    CSV or other files of records. See
    [Pretraining](../guides/pretraining.md#train-on-source-code).
    """

    ignore_fields: types.NameList = []
    """Fields of the records to ignore, such as `[url, label]`. ulysft does not use these fields, does not warn that
    they are unused, and does not refuse a record because of them.
    """

    turns: Literal["auto", "whole"] = "auto"
    """How a conversation goes through the chat template. `auto` trains each assistant turn with the context that it has
    at inference, which takes several examples if the template rewrites earlier turns. `whole` renders each conversation
    once, as a single example. See [Chat templates](chat-templates.md).
    """

    encoding: Annotated[types.Encoding | None, ReadAs.VERBATIM] = None
    """The encoding of text files that are not Unicode, as the name of a Python codec, such as `cp1252`. `null` reads
    UTF-8, UTF-16 and UTF-32, and refuses any other file.
    """

    seq_len: Count | None = None
    """The maximum number of tokens in a [row](../concepts/glossary.md#row), such as `8192` or `128Ki`. `null` makes the
    rows long enough for the longest example, with room for the examples that share its prefix. You must set a length
    for `task=pretrain` and for `data.streaming`.
    """

    min_length: Count | None = None
    """Leaves out each record whose longest example has fewer tokens than this, such as `32Ki`, and counts it in the
    run's summary. Use it to train only on the long documents of a corpus. It applies to evaluation data too.
    """

    marker: types.OptionalVerbatimText = "### Answer:"
    """The text that separates the prompt from the answer in a record's `text` field. The model is trained on what
    follows the marker. `null` trains on the entire text.
    """

    prompt_marker: types.OptionalVerbatimText = None
    """The text that ends an answer and begins the next prompt in a record's `text` field, such as `### Question:`. Set
    it if one text contains `data.marker` several times.
    """

    packing: bool = True
    """`true` packs several examples into each [row](../concepts/glossary.md#row), where they do not attend to each
    other. `false` turns packing off, which gives more rows with fewer tokens in each.
    """

    share_context: bool | Literal["auto", "tree"] = "auto"
    """Which examples share their common prefix, so that it is computed once. With `auto`, the examples of one record
    share as a tree, as the turns of a reasoning chat do, and separate records share nothing. For `task=grpo`, `auto`
    means `tree`. `true` shares one prefix,
    such as a document, also between records. `tree` shares between records to any depth, as in
    [agent traces](../guides/agent-traces.md). Both put related records into the same step, so the run has fewer and
    larger steps. With `false`, the examples of one record share only the prefix that all of them have.
    """

    repeated_turns: Literal["each", "once"] = "each"
    """How often an assistant turn counts in the loss when several records contain it. `each` counts the turn for every
    record. `once` counts it once in an epoch, and needs `data.share_context=tree`.
    """

    shuffle: bool = True
    """`true` puts the [rows](../concepts/glossary.md#row) in a new order in each epoch, which `train.seed` determines.
    `false` turns shuffling off.
    """

    overlong: Literal["error", "drop", "trim_context"] = "error"
    """What to do with an example that is too long for `data.seq_len` or for the model. `error` stops the run before
    training, `drop` leaves the example out, and `trim_context` cuts off the beginning of its document or prompt. An
    answer is never cut.
    """

    bad_records: Literal["error", "skip"] = "error"
    """What to do with a record that cannot be used, such as broken JSON or an empty answer. `error` stops the run, and
    reports the file and the line. `skip` leaves the record out, and counts it in the run's summary.
    """

    streaming: bool = False
    """`true` tokenizes the data during training, instead of building a
    [token cache](../concepts/glossary.md#token-cache) first. Use it for data that is too large to tokenize in advance.
    Streaming needs `data.seq_len`, and usually `train.max_steps` or `train.token_budget`. See
    [Data sources](data-sources.md).
    """

    stride: Count | None = None
    """For `task=pretrain`, the number of tokens from the start of one [row](../concepts/glossary.md#row) to the start
    of the next. A stride below `data.seq_len` makes the rows overlap. The repeated tokens serve only as context, so
    each token is still trained on once. `null` means no overlap.
    """

    cache_dir: OptionalPath = None
    """The folder that holds the [token caches](../concepts/glossary.md#token-cache). `null` means `$HF_HOME/ulysft`,
    which is usually `~/.cache/huggingface/ulysft`. `ulysft cache` lists the token caches and removes old ones.
    """

    def sources(self, key: str) -> list[Source]:
        """Return the entries of `data.train` or `data.eval`, as `key` says, each in the form of a mapping."""
        entries = getattr(self, key) or []
        if not isinstance(entries, list):
            entries = [entries]
        return [Source(path=entry) if isinstance(entry, str) else entry for entry in entries]

    def paths(self, key: str) -> list[str]:
        """Return the path of each entry of `data.train` or `data.eval`, as `key` says."""
        return [source.path for source in self.sources(key)]

    def for_source(self, source: Source) -> Self:
        """Return the settings with which one source is read. They name no sources themselves."""
        changes = source.model_dump(exclude={"path", "weight", "name"})
        changes["columns"] = self.columns | source.columns
        changes["ignore_fields"] = [*self.ignore_fields, *source.ignore_fields]
        if "marker" in changes and source.marker is None:
            changes.setdefault("prompt_marker", None)  # It has no meaning without a marker.
        return self.model_copy(update=changes | {"train": None, "eval": None, "weights": None})

    @property
    def source_weights(self) -> list[float] | None:
        """The weight of each entry of `data.train`, or None if no weight is set in either way."""
        entries = self.train if isinstance(self.train, list) else [self.train]
        weights = [entry.weight if isinstance(entry, Source) else None for entry in entries]
        return [weight or 1.0 for weight in weights] if any(weights) else self.weights

    @property
    def eval_set_names(self) -> list[str]:
        """The names that the entries of `data.eval` have, each once and in their order."""
        return list(dict.fromkeys(source.name for source in self.sources("eval") if source.name))

    @property
    def shares_between_records(self) -> bool:
        """Whether separate records may share a prefix."""
        return self.share_context in (True, "tree")

    def cache_root(self) -> Path:
        """Return the folder that holds the token caches. By default it is in Hugging Face's cache."""
        from huggingface_hub.constants import HF_HOME

        return Path(self.cache_dir or Path(HF_HOME) / "ulysft").absolute()
