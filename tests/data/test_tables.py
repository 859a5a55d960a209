"""Tables that were joined, titled or typed with stray quotes give the right records, or name the line."""

import csv
import io
import random

import pandas as pd
import pytest

from ulysft import UserError
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.files import DEFAULT_OPTIONS, SourceFile
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import BadRecord

FIRST = "prompt,completion\nQ1,A1\n"
BOTH = [{"prompt": "Q1", "completion": "A1"}, {"prompt": "Q2", "completion": "A2"}]
STRAY = 'prompt\tcompletion\n"Open quote\tA1\nQ2\tA2\nclosing 5"\tA3\n'


class Tables:
    def __init__(self, folder):
        self.folder = folder

    def records(self, content, name="a.csv", **renamed):
        """Checks too that a stream which resumes at any record reads the same."""
        (path := self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        self.columns = Columns(renamed)
        self.file = SourceFile(name, str(path), "csv", options=DEFAULT_OPTIONS._replace(columns=self.columns))
        whole = list(read_records([self.file]))
        for at, record in enumerate(whole):
            assert repr(list(read_records([self.file], None, *record[1:3]))) == repr(whole[at:])
        return whole

    def fields(self, content, name="a.csv", **renamed):
        found = []
        for record in self.records(content, name, **renamed):
            if isinstance(record.data, BadRecord):
                raise record.data.to_user_error(f"{name}:{record.line}")
            found.append(self.columns.pick(record.data))
        return found

    def refusal(self, content, name="a.csv"):
        with pytest.raises(UserError) as error:
            self.fields(content, name)
        return str(error.value)


@pytest.fixture
def tables(tmp_path):
    return Tables(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "second",
    [
        "Prompt,Completion\nQ2,A2\n",
        '\ufeff"prompt","completion"\nQ2,A2\n',
        " PROMPT , Completion \nQ2,A2\n",
        'prompt, "completion"\nQ2, A2\n',
        "completion,prompt\nA2,Q2\n",
        '\ufeff"Completion","Prompt"\r\nA2,Q2\r\n',
        "completion;prompt\nA2;Q2\n",
        ",prompt,completion\n0,Q2,A2\n",
        "prompt,completion\n\ncompletion,prompt\nA2,Q2\nPrompt,Completion",
    ],
)
def test_rows_are_read_by_the_header_above_them(tables, second, encoding):
    assert tables.fields((FIRST + second).encode(encoding)) == BOTH and not tables.file.warnings


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (FIRST, "id,completion,source url,prompt\n7,A2,web,Q2\n"),
        (FIRST, 'completion,prompt,"notes\nby me"\nA2,Q2,none\n'),
        (FIRST, "id,prompt,completion\n\ncompletion,prompt\nA2,Q2\nPrompt,Completion"),
        (FIRST, "context,question,answer\nC,Q,A\n"),
        (FIRST, "\ufeffid,text\n1,a\n"),
        ("id,prompt,completion\n1,Q1,A1\n", "completion,prompt\nA2,Q2\n"),
        ("id,text\n1,a\n", "Text\nb\nTEXT\nc\n"),
    ],
)
def test_a_table_with_other_columns_needs_a_file_of_its_own(tables, first, second):
    with pytest.raises(
        UserError, match=r"(?s)a.csv:3: .* looks like a second header.*move its table into a separate file"
    ):
        tables.records(first + second)


def test_a_repeated_header_may_have_one_column_several_lines_or_renamed_fields(tables):
    assert tables.fields("text\na\nText\nb\nTEXT\nc\n") == [{"text": text} for text in "abc"]
    wrapped = 'prompt,completion,"notes\nby me"\n'
    assert tables.fields(f"{wrapped}Q1,A1,none\n{wrapped}Q2,A2,none\n") == BOTH
    assert tables.fields("Frage,Lösung\nQ1,A1\nLÖSUNG,frage\nA2,Q2\n", prompt="Frage", completion="Lösung") == BOTH


def test_each_joined_table_may_have_the_titles_of_the_first(tables):
    export = "\ufeffHarbour log\nExported,2024-0{0}-01\n\nprompt,completion\nQ{0},A{0}\n"
    assert tables.fields(export.format(1) + export.format(2)) == BOTH


@pytest.mark.parametrize("title", ["Harbour log", "Harbour log,", "Harbour log, March", "a,b,c", "\ufeffLog,March"])
def test_another_title_above_a_second_header_is_named(tables, title):
    content = f"{FIRST}{title}\n\ncompletion,prompt\nA2,Q2\n"
    with pytest.raises(UserError, match=r"a.csv:3: This looks like a title of the table whose header is in line 5"):
        tables.records(content)  # It is no bad record, so data.bad_records=skip does not pass over it.
    assert tables.fields(content.replace(f"{title}\n", "")) == BOTH


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (FIRST + "output,instruction\nA2,Q2\n", "a.csv:3: 'output,instruction' looks like a second header"),
        ("id,text\n1,one doc\ntext,source\nanother doc,web\n", "a.csv:3: 'text,source' looks like a second header"),
        (FIRST.strip() + "completion,prompt\nA2,Q2\n", "a.csv:2: The header of a second table begins in the middle"),
        (FIRST.strip() + '\ufeff"prompt","completion"\nQ2,A2\n', "a.csv:2: The header of a second table begins"),
    ],
)
def test_what_may_be_a_header_stops_the_reading(tables, content, said):
    """Skipping that one line would put the cells below it in the wrong fields."""
    with pytest.raises(UserError, match=said):
        tables.records(content)


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("prompt,completion", [["The opposite of question?", "answer"], ["prompt", "quick"], ["answer", "answer"]]),
        ("context,question,answer", [["Which word follows?", "question", "answer"], ["C1", "Q1", "A1"]]),
        ("text,kind", [["hello", "text"], ["bye", "code"], ["A long story.", "text"]]),
        ("kind,prompt,completion", [["text", "Question\nWhat is it?", "A1"], ["text", "input\n", "A2"]]),
        ("text", [["answer"], ["question,answer"], ["prompt"]]),
    ],
)
def test_a_row_that_holds_a_fields_name_is_kept(tables, header, rows):
    csv.writer(out := io.StringIO(), lineterminator="\n").writerows(rows)
    assert [[*record.data.values()] for record in tables.records(f"{header}\n{out.getvalue()}")] == rows


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (FIRST + "question,answer\n", "a.csv:3: 'question,answer'"),
        ("prompt,completion\nquestion,answer\nhot,cold\ninput,output\n", "a.csv:2: 'question,answer'"),
        ("id,text\nabc,text\n", "a.csv:2: 'abc,text'"),
    ],
)
def test_a_row_of_nothing_but_names_is_refused(tables, content, said):
    message = tables.refusal(content)
    assert f"{said} looks like a second header" in message and "convert the file to JSONL" in message


def test_a_column_of_media_types_is_read_with_one_warning(tables):
    assert tables.fields("type,text\ntext,Hello\ntext,Good night\n") == [{"text": "Hello"}, {"text": "Good night"}]
    assert "a.csv:2: 'text,Hello' is read as a row" in tables.file.warnings[0] and len(tables.file.warnings) == 1


@pytest.mark.parametrize("header", ["context,question,answer", "prompt,completion", "id,text", "text"])
@pytest.mark.parametrize(
    "title",
    [
        "Question, answer pairs",
        "Question, answer pairs\nExported, today, by me",
        "Harbour log, March",
        "Log; page 1 | draft",
        '"Questions, answers",,',
        "Answer",
    ],
)
def test_a_title_may_hold_separators(tables, title, header):
    row = {name: name[0].upper() for name in header.split(",")}
    assert [record.data for record in tables.records(f"{title}\n{header}\n{','.join(row.values())}\n")] == [row]


@pytest.mark.parametrize("title", ["Text, with notes", "Question, answer", "Prompt, completion, and more"])
def test_a_title_may_be_made_of_field_names(tables, title):
    assert tables.fields(f"{title}\n{FIRST}") == BOTH[:1]


def test_a_title_may_be_the_name_of_the_only_field(tables):
    assert tables.fields("Text\nid,text\n1,The lamp was dark.\n") == [{"text": "The lamp was dark."}]


def test_a_title_as_wide_as_a_table_of_documents(tables):
    assert tables.fields("Harbour log,March\nid,text\n1,The lamp was dark.\n") == [{"text": "The lamp was dark."}]


def test_a_table_of_unknown_names_does_not_pass_for_titles_in_silence(tables):
    assert tables.fields("ask,reply\nQ0,A0\n" + FIRST) == BOTH[:1]
    assert "a.csv:1: The lines above the header in line 3 are skipped as titles" in tables.file.warnings[0]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";"), ("a.csv", ", ")])
@pytest.mark.parametrize(
    "rows",
    [
        '"Open quote\tA1\nQ2\tA2\nclosing 5"\tA3\n',
        'Q1\t"Open quote\nQ2\tA2\nQ3\tclosing 5"\n',
        '"Open quote\tA1\r\n\r\nQ3\tclosing 5"\r\n',
        'Q1\t"Open quote\nQ2\tA2\nclosing 5"\tA3\n',
    ],
)
def test_stray_quotes_that_swallow_rows_are_refused(tables, name, separator, rows):
    content = f"prompt\tcompletion\nQ0\tA0\n{rows}Q4\tA4\n".replace("\t", separator)
    assert f"{name}:3: A quote joins lines 3 to 5 into one row" in tables.refusal(content, name)


def test_both_ways_out_of_a_stray_quote_work(tables):
    said = tables.refusal(STRAY, "a.tsv")
    assert "a.tsv:2: " in said and '"""Hello"' in said and "put each of its cells in quotes" in said
    as_text = tables.fields(STRAY.replace('"Open quote', '"""Open quote"'), "a.tsv")
    assert [record["prompt"] for record in as_text] == ['"Open quote', "Q2", 'closing 5"']
    as_one = tables.fields(STRAY.replace("A3", '"A3"'), "a.tsv")
    assert as_one == [{"prompt": "Open quote\tA1\nQ2\tA2\nclosing 5", "completion": "A3"}] and not tables.file.warnings


def test_a_table_that_quotes_rightly_elsewhere_is_read_with_a_warning(tables):
    assert len(tables.fields(STRAY + '"two\nlines"\tdéjà\n', "a.tsv")) == 2
    assert "a.tsv:2: A quote joins lines 2 to 4" in tables.file.warnings[0]


@pytest.mark.parametrize("separator", ",\t;")
@pytest.mark.parametrize(
    "row",
    [
        ["Hello, keeper.\nThe lamp, alas.\nWhy?", "Oil"],
        ["Why?", "Two things.\nOil, mostly."],
        ["Code?", "def f():\n\treturn 1"],
        ["Code?", "int a = 1\na++;"],
        ["Code?", "f(a,\n  b)"],
        ["call(a,\nb)", "  indented, too"],
        ["a,b\n1,2\n3,4", "x"],
    ],
)
def test_one_cell_of_several_lines_is_not_taken_for_rows(tables, separator, row):
    content = pd.DataFrame([row], columns=["prompt", "completion"]).to_csv(sep=separator, index=False)
    assert [[*record.values()] for record in tables.fields(content)] == [row] and not tables.file.warnings


@pytest.mark.parametrize("seed", range(12))
def test_what_a_csv_writer_wrote_reads_back(tables, seed):
    pick = random.Random(seed)
    pieces = ["lamp", "5", "answer", "text", ",", ", ", "\t", ";", "\n", "\n", '"', "é", " "]
    rows = [["A" + "".join(pick.choices(pieces, k=pick.randrange(9))) for _ in range(2)] for _ in range(40)]
    style = {"delimiter": ",\t;"[seed % 3], "quoting": (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)[seed % 4 == 0]}
    csv.writer(out := io.StringIO(), **style).writerows([["prompt", "completion"], *rows])
    assert [[*record.values()] for record in tables.fields(out.getvalue())] == rows


def test_a_record_has_the_cells_of_all_columns(tables):
    content = b",prompt,note,completion,note\n0,Q1,caf\xe9\x81,A1,x\n,Q2,,d\xc3\xa9j\xc3\xa0,\n"
    assert [record.data for record in tables.records(content)] == [
        {"column 1": "0", "prompt": "Q1", "note": "caf\ufffd", "completion": "A1", "note (column 5)": "x"},
        {"prompt": "Q2", "note": "", "completion": "déjà", "note (column 5)": ""},
    ]
    assert not tables.file.warnings
    assert tables.fields(",completion\nQ1,A1\n", prompt="column 1") == BOTH[:1]
