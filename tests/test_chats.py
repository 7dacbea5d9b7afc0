"""Reading chats, choosing what is calibrated on and scored, and whole answers."""

import csv
import json
import re
from types import SimpleNamespace

import pandas as pd
import pyarrow.parquet
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from transformers import PreTrainedTokenizerFast

from nbhelpers import CookbookError, quality
from nbhelpers.model import Tokenizer, load_tokenizer
from nbhelpers.model.chats import from_list, read_text_or_chats, text_id
from nbhelpers.notes import Notes
from nbhelpers.quantize import text as calibration
from nbhelpers.workspace import Workspace

CASES = ROOT / "tests" / "chats"
PAIRS = [(tiny.QUESTION, tiny.ANSWER), ("Say\n\nhello.", "你好\u2028café")]


def openai(question, answer):
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def sharegpt(question, answer):
    return {
        "conversations": [{"from": "Human", "value": question}, {"From": "GPT", "value": answer}]
    }


def alpaca(question, answer):
    instruction, _, rest = question.partition("\n\n")
    return {"Instruction": instruction, "input": rest, "output": answer}


def in_parts(question, answer):
    return openai([{"type": "text", "text": question}], answer)["messages"]


def completion(question, answer):
    return {"prompt": question, "completion": answer}


def completion_in_messages(question, answer):
    asked, answered = openai(question, answer)["messages"]
    return {"prompt": [asked], "completion": [answered]}


def preference(question, answer):
    return {"prompt": question, "chosen": answer, "rejected": "No."}


def preference_of_whole_chats(question, answer):
    chosen, rejected = (openai(question, each)["messages"] for each in (answer, "No."))
    return {"prompt": question, "chosen": chosen, "rejected": rejected}


FORMS = [openai, sharegpt, alpaca, completion, completion_in_messages, preference]


def said(chat):
    return " ".join("{role}:{content}".format_map(message) for message in chat.messages)


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def saved(folder, text, name="chats.jsonl"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.fixture(scope="module")
def model(finished):
    return Notes(Workspace(finished)).model()


@pytest.mark.parametrize("form", [*FORMS, preference_of_whole_chats, in_parts])
def test_every_form_gives_the_same_chats_however_it_was_saved(form, tmp_path):
    records = [form(*pair) for pair in PAIRS]
    files = {
        "a.jsonl": lines(records),
        "B.JSONL": "\ufeff\r\n" + lines(records).replace("\n", "\r\n \r\n"),
        "c.json": json.dumps(records, indent=2),
        "d.json": lines(records).rstrip(),
    }
    read = [read_text_or_chats(saved(tmp_path, text, name)) for name, text in files.items()]
    for chats in read:
        assert [chat.messages for chat in chats] == [openai(*pair)["messages"] for pair in PAIRS]
    assert {text_id(chats) for chats in read} == {text_id(from_list(records))}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_gives_the_same_chats_as_json(form, tmp_path):
    records = [form(*pair) for pair in [*PAIRS, ('Say "a, b; c"', "a, b; c")]]
    expected = text_id(from_list(records))
    for name, delimiter in {"a.csv": ",", "b.CSV": ";", "c.tsv": "\t"}.items():
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerows([records[0].keys(), []])
            for record in records:
                cells = record.values()
                writer.writerow(
                    cell if isinstance(cell, str) else json.dumps(cell) for cell in cells
                )
        assert text_id(read_text_or_chats(tmp_path / name)) == expected
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "d.parquet")
    assert text_id(read_text_or_chats(tmp_path / "d.parquet")) == expected


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("table.csv", 6, "user:Spell 0. assistant:It is aaa."),
        ("preference-pairs.json", 6, "user:Spell 0. assistant:It is aaa."),
        ("prompt-completion.jsonl", 6, "user:Spell 0. assistant:It is aaa."),
        ("value-parts.jsonl", 6, "user:Spell 0. assistant:It is aaa."),
        ("parquet.parquet", 5, "user:Hi assistant:Hello."),
        ("bare-lists.ndjson", 2, "user:Hi assistant:Hello."),
        ("history-as-messages.jsonl", 1, "user:Hi assistant:Hello. user:And now? assistant:Bye."),
        ("input-zero.jsonl", 1, "user:Double it\n\n0 assistant:0"),
        ("system-prompt-key.jsonl", 1, "system:Be a pirate user:Hi assistant:Arr"),
    ],
)
def test_a_trainers_data_is_read_as_it_was_meant_under_any_suffix(name, count, first, tmp_path):
    (tmp_path / "data.txt").write_bytes((CASES / name).read_bytes())
    for path in (CASES / name, tmp_path / "data.txt"):
        chats = read_text_or_chats(path)
        assert (len(chats), said(chats[0])) == (count, first)


def test_messages_in_a_table_from_pandas_are_read_or_refused_and_never_taken_for_text(tmp_path):
    records = [completion_in_messages(*pair) for pair in PAIRS]
    pd.DataFrame(records).to_csv(tmp_path / "lists.csv")
    assert text_id(read_text_or_chats(tmp_path / "lists.csv")) == text_id(from_list(records))
    records[0]["prompt"].insert(0, {"role": "system", "content": "Be brief."})
    pyarrow.Table.from_pylist(records).to_pandas().to_csv(tmp_path / "arrays.csv")
    with pytest.raises(CookbookError, match=r"line 2: its messages were printed.*JSON Lines"):
        read_text_or_chats(tmp_path / "arrays.csv")


def test_text_records_are_prose_without_their_json():
    text = read_text_or_chats(CASES / "text-column.jsonl")
    assert text.split("\n\n") == [
        f"The keeper lit lamp {n} before the storm came in from the west." for n in range(3)
    ]


def test_a_preference_pair_of_plain_texts_is_the_chosen_ones_prose(tmp_path):
    pair = {"chosen": "Human: Hi\n\nAssistant: Hello.", "rejected": "Human: Hi\n\nAssistant: No."}
    assert read_text_or_chats(saved(tmp_path, lines([pair]))) == pair["chosen"]


def test_an_answer_of_weight_0_is_context_and_is_not_scored(both_qwen3_tokenizers, tmp_path):
    ours, _ = both_qwen3_tokenizers
    messages = openai("Hi", "Bad.")["messages"] + openai("Again", "Good.")["messages"]
    messages[1]["weight"] = 0
    path = saved(tmp_path, lines([messages]))
    ((prompt, scored),) = quality.read_passages(SimpleNamespace(tokenizer=ours), path).cases
    assert "Bad." in ours.decode(prompt) and "Good." in ours.decode(scored)


def test_answers_that_kto_marks_as_bad_are_left_out():
    records = [completion("a", "good") | {"label": True}, completion("a", "bad") | {"label": False}]
    assert [said(chat) for chat in from_list(records)] == ["user:a assistant:good"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "city,people\nOslo,700\n", 'line 2: it needs "messages".*It has city, people'),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells"),
        ("a.csv", 'prompt,completion\n"a,b\n', "line 2: unexpected end"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.jsonl", (CASES / "image-key.jsonl").read_text(), 'line 1: its prompt has "image"'),
        ("a.jsonl", lines([openai("a", "b") | {"tools": "clock"}]), '"tools" must be a list'),
        ("a.jsonl", lines([openai("a", "b") | {"chat_template_kwargs": {"x": 1}}]), "may only"),
    ],
)
def test_what_cannot_be_read_whole_is_refused(name, text, message, tmp_path):
    with pytest.raises(CookbookError, match=message):
        read_text_or_chats(saved(tmp_path, text, name))


def test_a_parquet_file_that_unpacks_beyond_the_limit_is_refused(tmp_path):
    table = pyarrow.Table.from_pylist([completion("a" * 10**5, "b")] * 300)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(CookbookError, match="unpacks to more than the limit"):
        read_text_or_chats(tmp_path / "a.parquet")


def test_a_list_in_memory_names_a_bad_record_and_is_not_changed():
    records = [sharegpt("a", "b"), {"text": "c"}]
    with pytest.raises(CookbookError, match=r"chats\[1\]: it needs"):
        from_list(records)
    assert records[0] == sharegpt("a", "b")
    assert said(*from_list(openai("a", "b")["messages"])) == "user:a assistant:b"


@pytest.fixture(scope="module")
def qwen3(made_once):
    return made_once("real-vocabulary-qwen3", tiny.save_qwen3)


@pytest.fixture(scope="module")
def both_qwen3_tokenizers(qwen3, tmp_path_factory):
    ours = load_tokenizer(qwen3, tmp_path_factory.mktemp("qwen3"), thinking=True)
    return ours, PreTrainedTokenizerFast.from_pretrained(qwen3)


CALL = '<tool_call>\n{"name": "clock", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
THOUGHT = "<think>\nCount letters.\n</think>\n\nIt is aaa.<|im_end|>"


@pytest.mark.parametrize(
    ("name", "answer", "in_last_prompt"),
    [
        ("inline-think.jsonl", THOUGHT, "Spell 0."),
        ("reasoning-field.jsonl", THOUGHT, "Spell 0."),
        ("inline-tool-call.json", CALL, "Time in Oslo?"),
        ("tools-as-text.jsonl", CALL, '"description": "Tell the time."'),
        ("sharegpt-tool-roles.json", CALL, '<tool_response>\n{"time": "9:00"}'),
    ],
)
def test_qwen3s_data_is_calibrated_and_scored_on_apply_chat_templates_ids(
    both_qwen3_tokenizers, name, answer, in_last_prompt
):
    ours, theirs = both_qwen3_tokenizers
    chat = read_text_or_chats(CASES / name)[0]
    expected = theirs.apply_chat_template(chat.messages, chat.tools)["input_ids"]
    assert chat.tokens(ours, 10_000) == expected
    assert in_last_prompt in chat.prompt(ours, -1)
    prompt, scored = quality.read_passages(SimpleNamespace(tokenizer=ours), CASES / name).cases[0]
    first_turn = theirs.apply_chat_template(chat.messages[:2], chat.tools)["input_ids"]
    assert [*prompt, *scored, *ours.encode("\n")] == first_turn
    assert scored[-len(theirs.encode(answer)) :] == theirs.encode(answer)


def test_chats_under_another_suffix_are_not_taken_for_prose(tmp_path):
    (chat,) = read_text_or_chats(saved(tmp_path, lines([sharegpt(*PAIRS[0])]), "chats.txt"))
    assert chat.messages == openai(*PAIRS[0])["messages"]
    assert read_text_or_chats(saved(tmp_path, "[1] A note.\n", "prose.txt")) == "[1] A note."


def test_alpacas_system_and_history_are_kept(tmp_path):
    record = alpaca("c", "d") | {"system": "s", "history": [["a", "b"]]}
    (chat,) = read_text_or_chats(saved(tmp_path, lines([record])))
    assert said(chat) == "system:s user:a assistant:b user:c assistant:d"


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (json.dumps(openai("a", "b"))[:-1], "bad JSON"),
        ('{"text": "a"}', 'needs "messages"'),
        (json.dumps(openai("a", None)), "must be text"),
        (json.dumps(openai([{"type": "image_url"}], "b")), "must be text"),
        (json.dumps(openai("a", "\ud83d")), "surrogate"),
        (json.dumps(openai("a", "b")).replace("user", "usr"), "role 'usr'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "assistant's answer"),
    ],
)
def test_a_bad_record_is_named_by_its_line(bad, cause, tmp_path):
    good = json.dumps(openai(*PAIRS[1]), ensure_ascii=False)
    with pytest.raises(CookbookError, match=f"chats.jsonl, line 3: .*{re.escape(cause)}"):
        read_text_or_chats(saved(tmp_path, f"{good}\n\n{bad}\n{good}\n"))
    with pytest.raises(CookbookError, match=f"chats.json, line 3: .*{re.escape(cause)}"):
        read_text_or_chats(saved(tmp_path, f"[\n{good},\n{bad},\n{good}]", "chats.json"))


@pytest.mark.parametrize("text", ["[{0},\n{0},\n", "[{0},\n{0}", "{0}\n{0}]"])
def test_a_list_that_was_cut_between_its_records_is_refused(text, tmp_path):
    with pytest.raises(CookbookError, match="bad JSON"):
        read_text_or_chats(saved(tmp_path, text.format(json.dumps(openai("a", "b"))), "a.json"))


WORDS = st.sampled_from(
    [
        "messages",
        "conversations",
        "role",
        "content",
        "from",
        "value",
        "instruction",
        "output",
        "history",
        "system",
        "text",
        "user",
        "assistant",
        "tools",
        "tool_calls",
        *("prompt", "chosen", "completion", "type", "reasoning", "function_call", "tool_call"),
        *("chat_template_kwargs", "function", "name", "label"),
    ]
)
ANY_JSON = st.recursive(
    WORDS | st.none() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner)
)


@given(extra=st.dictionaries(WORDS, ANY_JSON), form=st.sampled_from([openai, alpaca]))
def test_any_record_is_read_or_refused_by_its_line(tmp_path_factory, extra, form):
    path = saved(tmp_path_factory.getbasetemp(), lines([form("a", "b") | extra]))
    try:
        (chat,) = read_text_or_chats(path)
        assert all(isinstance(message["content"], str) for message in chat.messages)
    except CookbookError as refusal:
        assert "line 1" in str(refusal)


def test_only_the_assistants_tokens_are_scored_and_the_users_own_data_is_trusted(model, tmp_path):
    two_turns = openai("Hi<|end|>", "One.")["messages"] + openai("More", "Two.")["messages"]
    path = saved(tmp_path, lines([openai("word " * 300, "Too long."), two_turns]))
    passages = quality.read_passages(model, path, context_length=256)
    decode = model.tokenizer.decode
    assert [decode(scored) for _, scored in passages.cases] == ["One.<|end|>", "Two.<|end|>"]
    first = passages.cases[0][0]
    assert decode(first) == "<|begin|><|user|>\nHi<|end|><|end|><|assistant|>\n"
    assert first.count(model.tokenizer.eos_ids[0]) == 2
    with pytest.raises(CookbookError, match="fill the context of 8"):
        quality.read_passages(model, path, context_length=8)


@pytest.mark.parametrize("name", ["chats.jsonl", "prose.txt"])
def test_of_ten_megabytes_only_what_is_used_is_tokenized(model, name, tmp_path, monkeypatch):
    records = [openai(f"Spell {n}.", tiny.FILLER) for n in range(40_000)]
    path = saved(tmp_path, lines(records) if "chats" in name else tiny.FILLER * 62_000, name)
    assert path.stat().st_size > 10**7
    encode, lengths = Tokenizer.encode, []
    monkeypatch.setattr(Tokenizer, "encode", lambda s, t: lengths.append(len(t)) or encode(s, t))
    quality.read_passages(model, path)
    used = calibration.excerpt(model.tokenizer, read_text_or_chats(path))
    rows = calibration.calibration_rows(model.tokenizer, used)
    assert rows.shape == (84, 128) and sum(lengths) < 500_000
    if "chats" in name:
        assert all(model.tokenizer.decode(r).startswith("<|begin|><|user|>") for r in rows.tolist())
        assert max(int(chat.place.split()[-1]) for chat in used) > 30_000


def test_the_float_models_answers_in_a_batch_are_those_of_transformers(model, tiny_model):
    from transformers import AutoModelForCausalLM

    from nbhelpers.quality.batch import greedy

    theirs = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    questions = [tiny.QUESTION, "Spell 3.", f"{tiny.SPLIT_QUESTION}\n\n{tiny.FILLER}", tiny.STORY]
    prompts = [model.tokenizer.encode(model.tokenizer.chat_prompt(each)) for each in questions]
    weights, requests = torch.load(model.weights_path), [(prompt, 24) for prompt in prompts]
    ours = greedy(model.shape, weights, requests, model.tokenizer.eos_ids)
    for prompt, answer in zip(prompts, ours, strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        assert answer == expected[0, len(prompt) :].tolist()
    assert len(ours[1]) < 24 == len(ours[3])
