"""Reading chats, choosing what is calibrated on and scored, and whole answers."""

import json
import re

import nbformat
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from nbhelpers import CookbookError, quality
from nbhelpers.model import Tokenizer
from nbhelpers.model.chats import read_text_or_chats, text_id
from nbhelpers.notes import Notes, notebook_path
from nbhelpers.quantize import text as calibration
from nbhelpers.workspace import Workspace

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


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def saved(folder, text, name="chats.jsonl"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.fixture(scope="module")
def model(finished):
    return Notes(Workspace(finished)).model()


@pytest.mark.parametrize("form", [openai, sharegpt, alpaca, in_parts])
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
    assert len({text_id(chats) for chats in read}) == 1


def test_chats_under_another_suffix_are_not_taken_for_prose(tmp_path):
    (chat,) = read_text_or_chats(saved(tmp_path, lines([sharegpt(*PAIRS[0])]), "chats.txt"))
    assert chat.messages == openai(*PAIRS[0])["messages"]
    assert read_text_or_chats(saved(tmp_path, "[1] A note.\n", "prose.txt")) == "[1] A note."


def test_alpacas_system_and_history_are_kept(tmp_path):
    record = alpaca("c", "d") | {"system": "s", "history": [["a", "b"]]}
    (chat,) = read_text_or_chats(saved(tmp_path, lines([record])))
    said = " ".join("{role}:{content}".format_map(message) for message in chat.messages)
    assert said == "system:s user:a assistant:b user:c assistant:d"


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


def test_only_the_assistants_tokens_are_scored_and_a_users_text_stays_text(model, tmp_path):
    two_turns = openai("Hi<|end|>", "One.")["messages"] + openai("More", "Two.")["messages"]
    path = saved(tmp_path, lines([openai("word " * 300, "Too long."), two_turns]))
    passages = quality.read_passages(model, path, context_length=256)
    decode = model.tokenizer.decode
    assert [decode(scored) for _, scored in passages.cases] == ["One.<|end|>", "Two.<|end|>"]
    first = passages.cases[0][0]
    assert decode(first) == "<|begin|><|user|>\nHi<|end|><|end|><|assistant|>\n"
    assert first.count(model.tokenizer.eos_ids[0]) == 1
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
    assert rows.shape == (42, 256) and sum(lengths) < 500_000
    if "chats" in name:
        assert all(model.tokenizer.decode(r).startswith("<|begin|><|user|>") for r in rows.tolist())
        assert max(int(chat.place.split()[-1]) for chat in used) > 30_000


def test_the_float_models_answers_in_a_batch_are_those_of_transformers(model, tiny_model):
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    questions = [tiny.QUESTION, "Spell 3.", f"{tiny.SPLIT_QUESTION}\n\n{tiny.FILLER}", tiny.STORY]
    prompts = [model.tokenizer.encode(model.tokenizer.chat_prompt(each)) for each in questions]
    cells = {cell.id: cell.source for cell in nbformat.read(notebook_path("quality"), 4).cells}
    imports = cells["cell-02"].partition("step = ")[0]
    exec("\n".join([imports, cells["batch-code"], cells["greedy-code"]]), known := {"llama": model})
    ours = known["greedy"](torch.load(model.weights_path), [(prompt, 24) for prompt in prompts])
    for prompt, answer in zip(prompts, ours, strict=True):
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        assert answer == expected[0, len(prompt) :].tolist()
    assert len(ours[1]) < 24 == len(ours[3])
