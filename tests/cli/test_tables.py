"""Tables and chats as samples."""

import csv
import json
import tracemalloc
from pathlib import Path

import pytest
import torch
import transformers
from commands import run_command
from text_models import tokenizer_of

from castplan import CastplanError
from castplan.cli.examples import TextOptions, examples_in
from castplan.cli.loading import loaded
from castplan.cli.subject import Subject

TEXTS = ["a, b", 'b "a"\nb', "é a"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row) + "\n\n" for row in ROWS)
SIZES = {"vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content, *columns, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [each.example for each in examples_in(Path(name), TextOptions(columns, **options))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'id,text\n0,"a, b"\n1,"b ""a""\nb"\n2,é a\n'),
        ("t.CSV", '\ufeff\r\nid; Text ;\r\n0;a, b;\r\n;;\r\n7;;\r\n1;"b ""a""\r\nb";\r\n2; é a;'),
        ("t.csv", ',text,day\n0,"a, b",2024-01-02\n1,"b ""a""\nb",2024-01-03\n2,é a\n'),
        ("t.tsv", 'text\na, b\n"b ""a""\nb"\né a\n'),
        ("t.tsv", 'id,text\n0,"a, b"\n1,"b ""a""\nb"\n2,é a\n'),
        ("t.jsonl", LINES + '{"id": 9, "text": null}\n{"text": NaN}\n{}'),
        ("t.json", LINES),
        ("t.json", json.dumps(ROWS, indent=1)),
        ("t.json", json.dumps(TEXTS)),
        ("t.json", json.dumps({"version": 1, "data": ROWS})),
        ("t.json", json.dumps({"id": [0, 1, 2], "text": TEXTS})),
        ("t.json", json.dumps({"text": dict(enumerate(TEXTS))})),
    ],
)
def test_each_way_to_save_a_table_gives_the_same_texts(name, content):
    assert read(name, content) == read(name, content, "TEXT") == TEXTS


def test_parquet():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {"id": 3, "text": None}]), "t.parquet")
    assert examples_in(Path("t.parquet"), TextOptions()) == list(enumerate(TEXTS, 1))


@pytest.mark.parametrize(
    ("name", "content", "columns", "message"),
    [
        ("t.csv", "query,passage,score\na,b,1\n", (), "several columns of text.* among: 'query', 'passage'.$"),
        ("t.csv", "query,passage\na,b\n", ("text",), "no column 'text'. Give --column one of: 'query', 'passage'"),
        ("t.csv", "id\n1\n", (), "no column of text"),
        ("t.csv", "text,text\na,b\n", (), "two columns named 'text'"),
        ("t.csv", "My export\nid,text\n1,a\n", (), "Row 2 .* title above the header"),
        ("t.csv", "My export,\nid,text\n1,a\n", (), "Row 2 .* title above the header"),
        ("t.csv", 'text\na\n"b\nc\n', (), "Row 3 .* quote"),
        ("t.csv", "text\n", (), "has no rows"),
        ("t.csv", "id,text\n1,\n", ("text",), "no row .* has text"),
        ("t.csv", "text\né\n".encode("cp1252"), (), "not in UTF-8"),
        ("t.jsonl", '{"text": "a"}\n{"text"\n', (), "Line 2 .* not JSON"),
        ("t.jsonl", '{"text": {"a": 1}}\n', ("text",), "Row 1 .* has no text"),
    ],
)
def test_what_is_unclear_is_refused_by_its_cause(name, content, columns, message):
    with pytest.raises(CastplanError, match=message):
        read(name, content, *columns)


def test_a_long_table_is_sampled_evenly_in_constant_memory():
    def sampled(count):
        Path("t.csv").write_text("text\n" + "".join(f"row {number}\n" for number in range(count)))
        tracemalloc.start()
        try:
            return examples_in(Path("t.csv"), TextOptions()), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (_, small_peak), (rows, peak) = sampled(3_000), sampled(30_000)
    assert rows == examples_in(Path("t.csv"), TextOptions())
    assert all(text == f"row {number - 2}" for number, text in rows)
    assert all(20 < sum(number // 7501 == quarter for number, _ in rows) < 45 for quarter in range(4))
    assert peak < 1.5 * small_peak


def save(model, template=None):
    names = ["input_ids", "attention_mask", *([] if model.can_generate() else ["token_type_ids"])]
    tokenizer = tokenizer_of(separator="|", pad_token="?", chat_template=template, model_input_names=names)
    model.save_pretrained("m")
    tokenizer.save_pretrained("m")
    return tokenizer


def batches(name, **options):
    with loaded(Subject("hf:m", [Path(name)], (), None, text=TextOptions(**options))) as subject:
        return [batch.kwargs for batch in subject.batches], subject.origins


@pytest.mark.lengthy
def test_a_reranker_gets_padded_pairs_and_refuses_single_texts(capfd):
    config = transformers.BertConfig(**SIZES, num_labels=1, sentence_transformers={"activation_fn": None})
    tokenizer = save(transformers.BertForSequenceClassification(config))
    pairs = [("a " * (1 + number % 3) + "b", "b " * (number % 5) + "a") for number in range(12)]
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage"), *pairs])
    found, origins = batches("t.csv", columns=("query", "passage"))
    assert len(found) == 4
    assert origins[1] == "rows 5, 6, 7 of t.csv"
    for start, batch in zip(range(0, 12, 3), found, strict=True):
        expected = tokenizer(*map(list, zip(*pairs[start : start + 3], strict=True)), padding=True, return_tensors="pt")
        torch.testing.assert_close(batch, dict(expected))

    line = "convert hf:m --samples t.csv --column query"
    assert run_command(capfd, f"{line} --column passage")[0] == 0
    status, _, err = run_command(capfd, line)
    assert status == 2
    assert "scores pairs of texts" in err


@pytest.mark.lengthy
def test_chats_go_through_the_template():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    save(model, TEMPLATE)
    turns = [("user", "a"), ("assistant", "b"), ("user", "a b"), ("assistant", "b b")]
    messages = [{"role": role, "content": content} for role, content in turns]
    Path("c.jsonl").write_text(json.dumps({"source": "web", "messages": messages}))
    assert batches("c.jsonl")[0][0]["input_ids"].tolist() == [[1, 4, 2, 5, 1, 4, 5, 2]]
    Path("p.txt").write_text("a b\nb\n")
    tokens = [batch["input_ids"].tolist() for batch in batches("p.txt", is_chat=True)[0]]
    assert tokens == [[[1, 4, 5, 2]], [[1, 5, 2]], [[1, 4, 5, 2], [1, 5, 2, 0]]]

    Path("m/chat_template.jinja").unlink()
    with pytest.raises(CastplanError, match="no chat template"):
        batches("c.jsonl")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("p.txt --column text", "--column is for samples in .csv"),
        ("t.csv --column a --column b --column c", "twice for pairs"),
        ("t.csv --stream", "not the steps of a stream"),
    ],
)
def test_options_that_do_not_fit_the_samples(capfd, options, message):
    Path("p.txt").touch()
    Path("t.csv").touch()
    status, _, err = run_command(capfd, f"convert hf:m --samples {options}")
    assert status == 2
    assert message in err


def test_a_repeated_row_is_left_out_since_it_would_not_be_unseen(capsys):
    Path("t.csv").write_text("text\na\nb\na\nc\nb\n")
    assert examples_in(Path("t.csv"), TextOptions()) == [(2, "a"), (3, "b"), (5, "c")]
    assert "2 of the rows" in capsys.readouterr().err
