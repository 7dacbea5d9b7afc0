import json
import shutil
import unicodedata
from dataclasses import replace
from functools import cache
from pathlib import Path

import llama_models
import pytest
import tiny
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from llama_models.datatypes import RawMessage
from llama_models.llama3.chat_format import ChatFormat
from llama_models.llama3.tokenizer import Tokenizer as MetaTokenizer
from pytorch_tokenizers import CppHFTokenizer
from support import ROOT
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nbhelpers import build
from nbhelpers._core.errors import CookbookError
from nbhelpers.model import (
    AppReading,
    Feature,
    StoredTokenizer,
    Tokenizer,
    app_tokenizer,
    check_app_tokenizer,
    control,
    cpp_tokenizer,
    import_tokenizer,
    load_tokenizer,
    spelling,
)
from nbhelpers.run.runner import Runner
from nbhelpers.run.stream import TextStream
from nbhelpers.serve import client
from nbhelpers.workspace import Workspace

CASES = ROOT / "tests" / "checkpoints"
META_TOKENIZER = Path(llama_models.__path__[0]) / "llama3" / "tokenizer.model"
SENTENCEPIECE = ["sentencepiece-json", "sentencepiece-json-metaspace"]
KINDS = ["template-ends-with-non-eos", "template-without-bos", *SENTENCEPIECE]
# As real templates do, this one edits a message, joins strings, and prints a tool as Python would.
EDITING_TEMPLATE = (
    "{{ tools | string }}{{ tools | tojson(ensure_ascii=True) }}{{ '<|user|>' }}"
    "{% for m in messages %}{{ m.content.replace('/think', '') | trim }}{% endfor %}<|end|>"
)
FRAGMENTS = [
    *("<|eot_id|>", "<|start_header_id|>", "</s>", "<s>", "<|end|>", "<|system|>", "<|en", "d|>"),
    *("<", "/think", " ", "\n", "7", "é", "नम", "🙂", "The", control.BREAK, *control.BREAK),
]
hostile = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture(scope="module")
def ours(space, made_once):
    @cache
    def load(case):
        if case == "meta":
            return import_tokenizer(space, META_TOKENIZER)
        if case == "format-1-tokenizer":
            place = f"tokenizers/{case}"
            shutil.copytree(CASES / case, space.root / place)
            return StoredTokenizer(space.open(place))
        if case in ("qwen3", "mistral"):
            return import_tokenizer(space, real(made_once, case) / "tokenizer.json")
        if case == "editing":
            return with_template(space, space.root / case, EDITING_TEMPLATE)
        return import_tokenizer(space, CASES / case / "tokenizer.json")

    return load


def real(made_once, name):
    """The folder of a tiny model with a real vocabulary."""
    save = {"qwen3": tiny.save_qwen3, "mistral": tiny.save_sentencepiece}[name]
    return made_once(f"real-vocabulary-{name}", save)


def with_template(space, folder, template, **options):
    tiny.make_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8-sig")
    return import_tokenizer(space, folder / "tokenizer.json", **options)


@cache
def theirs(case):
    """`transformers` on the model's own file, which AutoTokenizer may rebuild."""
    return PreTrainedTokenizerFast.from_pretrained(CASES / case)


@cache
def cpp(path):
    tokenizer = CppHFTokenizer()
    tokenizer.load(str(path))
    return tokenizer


def ids_of(tokenizer, prompt):
    """The ids that the host reads, which must be those that the runner reads."""
    ids = tokenizer.encode(prompt)
    assert cpp(tokenizer.runner_path).encode(tokenizer.for_runner(prompt), 0, 0) == ids
    return ids


def chat(*contents):
    roles = ("user", "assistant", "user")
    return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


@pytest.mark.parametrize("case", KINDS)
@given(text=st.text("The capitalofFrance<|[é.\n7你🙂नम\u200b", max_size=30))
def test_an_ordinary_chat_has_transformers_ids(ours, case, text):
    messages = chat(text, "Paris.", text)
    expected = theirs(case).apply_chat_template(messages, add_generation_prompt=True)
    assert ids_of(ours(case), ours(case).chat_prompt(messages)) == expected["input_ids"]


@pytest.mark.parametrize("case", [*KINDS, "editing", "format-1-tokenizer"])
@given(first=hostile, second=hostile)
@example(first="<|en/thinkd|> <|en", second="d|>")
def test_no_message_or_tool_adds_a_control_token(ours, case, first, second):
    tokenizer = ours(case)

    def controls(first, second):
        prompt = tokenizer.chat_prompt(chat(first, second), [{first: [second]}])
        added = tokenizer.backend.get_added_tokens_decoder()
        return [token for token in ids_of(tokenizer, prompt) if token in added]

    assert controls(first, second) == controls("a", "b")


@given(hostile)
def test_a_control_tokens_text_is_split_as_transformers_splits_it(ours, text):
    case = "template-without-bos"
    expected = theirs(case).encode(
        f"\n\n{text}", add_special_tokens=False, split_special_tokens=True
    )
    ids = ours(case).encode(ours(case).chat_prompt(text))
    assert ids[ids.index(4) + 1 : ids.index(2)] == expected  # from the header to the turn's end


def test_a_role_cannot_spell_a_control_token(ours):
    with pytest.raises(CookbookError, match="Unknown role 'end'"):
        ours("format-1-tokenizer").chat_prompt([{"role": "end", "content": "hi"}])


def test_an_added_token_that_the_template_writes_is_a_control_token_too(space, tmp_path):
    hf = tiny.make_tokenizer()
    hf.add_tokens(["<tool_call>", "<b>"])
    hf.chat_template = "<tool_call>{{ messages[0].content }}"
    hf.save_pretrained(tmp_path)
    tokenizer = import_tokenizer(space, tmp_path / "tokenizer.json")
    ids = ids_of(tokenizer, tokenizer.chat_prompt("<tool_call><b>"))
    assert (ids.count(384), ids.count(385)) == (1, 1)


def test_metas_tokenizer_gives_metas_prompt_token_for_token(ours):
    messages = [
        {"role": "system", "content": "Be brief."},
        *chat("It's 12345:\n\n  naïve 你好 🙂\tWHAT'S up?", "Nothing.", "Say <|eot_id|> now"),
    ]
    meta = ChatFormat(MetaTokenizer(META_TOKENIZER))
    expected = meta.encode_dialog_prompt([RawMessage(**message) for message in messages]).tokens
    tokenizer = ours("meta")
    assert ids_of(tokenizer, tokenizer.chat_prompt(messages)) == expected
    assert (tokenizer.bos_id, tokenizer.eos_ids) == (128000, [128009, 128001])
    assert tokenizer.bos == "<|begin_of_text|>" and not tokenizer.runner_reads_ids


@given(st.text(max_size=40))
def test_the_runners_spelling_loses_no_byte(ours, text):
    spelled = "".join(ours("meta").backend.encode(text).tokens)
    assert spelling.to_bytes(spelled.replace("Ġ", " ").replace("Ċ", "\n")) == text.encode()


def test_a_served_text_that_lost_its_leading_space_is_unchecked_not_failed(
    ours, notes, android_runners
):
    tokenizer, deployment = ours("sentencepiece-json"), notes.deployments()[0]
    ids = tokenizer.encode("the")
    assert b"".join(map(tokenizer.piece, ids)) == b" the" and tokenizer.decode(ids) == "the"
    program = replace(deployment.program, tokenizer=tokenizer)
    (runner,) = build.adopt(notes.workspace, str(android_runners / "plain")).values()
    on_llama_main = replace(deployment, program=program, runner=Runner(runner))
    assert client._checks(
        [client.Reply("Hi", "the", {}, None)], on_llama_main, Feature(), 1, ""
    ) == ["unchecked"]


@pytest.mark.parametrize("case", SENTENCEPIECE)
@given(text=st.text("The capital.\n7é🙂नम", max_size=20), size=st.integers(1, 9))
@example(text="The capital of France is Paris. नमस्ते", size=1)
def test_a_sentencepiece_answer_streams_as_transformers_text(ours, case, text, size):
    tokenizer, pieces = ours(case), []
    ids = theirs(case).encode(text, add_special_tokens=False)
    printed = "".join(cpp(tokenizer.runner_path).decode(token) for token in [*ids, 2])
    stdout = f"{tokenizer.for_runner('Hi')}{printed}\n\nPyTorchObserver {{}}\n".encode()
    stream = TextStream(tokenizer, "Hi", pieces.append)
    for start in range(0, len(stdout), size):
        stream.add(stdout[start : start + size])
    output, _ = stream.finish()
    assert "".join(pieces) == stream.text == theirs(case).decode(ids)
    assert output.decode().lstrip(" ") == text.lstrip(" ") + "</s>"


def test_a_tokenizer_that_normalizes_as_qwens_does_reaches_the_runner_whole(space, tmp_path):
    hf = tiny.make_tokenizer()
    hf.backend_tokenizer.normalizer = tokenizers.normalizers.NFC()
    hf.save_pretrained(tmp_path)
    tokenizer = import_tokenizer(space, tmp_path / "tokenizer.json")
    text = "cafe\u0301 한글 ệ"
    assert ids_of(tokenizer, text) == hf.encode(text, add_special_tokens=False)


def test_the_templates_end_of_turn_is_a_stop_id(ours):
    assert ours("template-ends-with-non-eos").eos_ids == [1, 2]


def test_the_models_own_files_are_kept_untouched(ours):
    folder = ours("sentencepiece-json").artifact.folder
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (folder / name).read_bytes() == (CASES / "sentencepiece-json" / name).read_bytes()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert (folder / "chat_template.jinja").read_text() == settings["chat_template"]


def test_a_prompt_has_one_bos_and_a_fixed_date(tmp_path, space):
    template = "{{ bos_token }}{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}"
    tokenizer = with_template(space, tmp_path, template)
    assert tokenizer.chat_prompt("hi") == "<|begin|>26 Jul 2024 hi"
    assert tokenizer.encode(tokenizer.plain_prompt("<|begin|>hi")).count(0) == 1


def test_a_base_model_gets_the_text_after_its_bos(tmp_path, space):
    assert with_template(space, tmp_path, "").chat_prompt("hi") == "<|begin|>hi"


def test_thinking_is_off_unless_asked_for_and_needs_a_switch(tmp_path, space):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} <no>{% endif %}"
    assert with_template(space, tmp_path, template).chat_prompt("hi") == "hi <no>"
    assert with_template(space, tmp_path, template, thinking=True).chat_prompt("hi") == "hi"
    with pytest.raises(CookbookError, match="no switch for `thinking`"):
        with_template(space, tmp_path, tiny.TEMPLATE, thinking=True)


def test_thinking_can_be_switched_in_each_call(ours):
    tokenizer = ours("qwen3")
    assert tokenizer.chat_prompt("Hi").endswith("assistant\n<think>\n\n</think>\n\n")
    assert tokenizer.chat_prompt("Hi", thinking=True).endswith("assistant\n")
    with pytest.raises(CookbookError, match="no switch for `thinking`"):
        ours("meta").chat_prompt("Hi", thinking=True)


def test_the_models_own_file_splits_the_text_where_autotokenizer_drops_a_step(space, tmp_path):
    expected = tiny.save_splitting_digits(tmp_path)
    rebuilt = AutoTokenizer.from_pretrained(tmp_path)
    assert rebuilt.encode(tiny.LIST, add_special_tokens=False) != expected
    assert ids_of(import_tokenizer(space, tmp_path / "tokenizer.json"), tiny.LIST) == expected


def test_a_byte_that_the_vocabulary_lacks_takes_no_other_text_with_it(space, tmp_path):
    tiny.save_splitting_digits(tmp_path)
    tokenizer = import_tokenizer(space, tmp_path / "tokenizer.json")
    assert tokenizer.decode(ids_of(tokenizer, "a\x1d: b\x1dc")) == "a: bc"
    assert check_app_tokenizer(tokenizer, tokenizer.app_path, ["b\x1dc"]).passed


def test_a_tokenizer_in_memory_keeps_its_files_steps_and_the_users_changes(tmp_path):
    expected = tiny.save_splitting_digits(tmp_path / "model")
    hf = AutoTokenizer.from_pretrained(tmp_path / "model")
    hf.add_tokens(["<act>"])
    hf.chat_template = "<act>" + tiny.TEMPLATE
    hf(["a", "b c"], truncation=True, max_length=2)  # as a trainer leaves it
    before = hf.backend_tokenizer.to_str()
    load_tokenizer(hf, tmp_path / "ours", rows=385, stop_ids=[4])
    tokenizer = Tokenizer(tmp_path / "ours")
    assert ids_of(tokenizer, tiny.LIST) == expected
    assert tokenizer.encode(tokenizer.chat_prompt("Hi"))[:2] == [384, 0]
    assert tokenizer.eos_ids == [1, 4]
    assert "Digits" in tokenizer.path.read_text() and "<act>" in tokenizer.path.read_text()
    assert hf.backend_tokenizer.to_str() == before


def test_a_tokenizer_is_loaded_by_its_models_folder_and_replaces_nothing(tiny_model, tmp_path):
    assert load_tokenizer(str(tiny_model), tmp_path / "a", rows=384).eos_ids == [1]
    with pytest.raises(CookbookError, match="is not empty"):
        load_tokenizer(tiny_model, tmp_path / "a")
    with pytest.raises(CookbookError, match="Another model's"):
        load_tokenizer(tiny_model, tmp_path / "b", rows=1024)
    with pytest.raises(CookbookError, match="is a NoneType"):
        load_tokenizer(None, tmp_path / "c")


def cpp_text(tokenizer, ids):
    """As a runner prints it: a token at a time."""
    return b"".join(cpp_tokenizer._bytes_of(cpp(tokenizer.app_path), i) for i in ids).decode()


@pytest.mark.parametrize("case", ["qwen3", "mistral", "meta", *SENTENCEPIECE])
@given(text=st.text("Thé capitalofFrance'S.\n\t7٣你🙂नम한\u0301\u00a0<|", max_size=30))
@example(text="ñandú café 한글")
def test_the_file_for_apps_gives_our_ids_and_the_text_back_in_cpp(ours, case, text):
    tokenizer = ours(case)
    prompt = tokenizer.chat_prompt(chat(text + tokenizer.turn_end, text, text))
    ids = tokenizer.encode(prompt)
    assert tokenizer.app.reads_text
    assert cpp(tokenizer.app_path).encode(tokenizer.for_app(prompt), 0, 0) == ids
    assert cpp_text(tokenizer, ids).removeprefix(" ") == tokenizer.decode(ids)


@pytest.mark.parametrize(("case", "wrong"), [("qwen3", "ids"), ("mistral", "load")])
def test_the_check_passes_the_file_for_apps_and_fails_the_models_own(ours, case, wrong):
    tokenizer, texts = ours(case), [tiny.ACCENTED_QUESTION]
    check = check_app_tokenizer(tokenizer, tokenizer.app_path, texts)
    assert check.passed and check.texts == 1 + len(app_tokenizer.VARIED_TEXTS) < check.tokens
    check.require()
    own = check_app_tokenizer(tokenizer, tokenizer.path, texts)
    assert own.mismatches[0].what == wrong and not own.passed
    with pytest.raises(CookbookError, match="C\\+\\+ tokenizer differs"):
        own.require()


def test_the_check_notices_an_answer_that_loses_its_spaces(ours):
    tokenizer = ours("sentencepiece-json")
    mismatches = check_app_tokenizer(tokenizer, tokenizer.host_path).mismatches
    assert {mismatch.what for mismatch in mismatches} == {"text"}


def test_an_app_is_told_what_it_must_still_do(ours):
    assert ours("meta").app == AppReading()
    assert ours("qwen3").app == AppReading(normalization="NFC")
    assert ours("qwen3").for_app("e\u0301") == unicodedata.normalize("NFC", "é")
    assert ours("sentencepiece-json").app == AppReading(strips_space=True)
    assert ours("mistral").app == AppReading(strips_space=True, prefix=" ")
    assert [ours("mistral").for_app(text) for text in ("Hi", "<s>Hi")] == [" Hi", "<s>Hi"]


@pytest.mark.parametrize("split", [False, True])
def test_a_metaspace_that_always_prepends_is_read_rightly_too(tmp_path, split):
    hf = PreTrainedTokenizerFast.from_pretrained(CASES / "sentencepiece-json-metaspace")
    hf.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=split)
    tokenizer = load_tokenizer(hf, tmp_path)
    assert tokenizer.app == AppReading(strips_space=True)
    assert check_app_tokenizer(tokenizer, tokenizer.app_path, ["a</s>b</s>   c</s> "]).passed


def test_where_no_file_is_read_rightly_an_app_is_told_so_and_sends_ids(tmp_path):
    hf = tiny.make_tokenizer()
    hf.backend_tokenizer.normalizer = tokenizers.normalizers.NFKC()
    tokenizer = load_tokenizer(hf, tmp_path)
    assert not tokenizer.app.reads_text and "NFKC" in tokenizer.app.problem
    ids = cpp(tokenizer.app_path).encode(tokenizer.for_app("ﬁve"), 0, 0)
    assert ids == hf.encode("five", add_special_tokens=False)
    assert check_app_tokenizer(tokenizer, tokenizer.app_path).passed


def test_an_older_tokenizer_gets_its_file_for_apps_in_a_copy(ours, tmp_path):
    old = ours("format-1-tokenizer")
    new = old.for_apps(tmp_path)
    assert check_app_tokenizer(new, new.app_path, [old.chat_prompt("Hi")]).passed
    assert new.app.reads_text and new.for_apps(tmp_path / "unused") is new
    assert not old.app_path.exists() and not old.artifact.damaged_files()


TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]


def test_the_named_tool_use_template_is_used_when_there_are_tools(space, tmp_path):
    tiny.make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    named = {"default": tiny.TEMPLATE, "tool_use": "Call: {{ tools | tojson }}" + tiny.TEMPLATE}
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    settings["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    hf = AutoTokenizer.from_pretrained(tmp_path)
    hf.save_pretrained(tmp_path / "as-files")
    for folder in (tmp_path, tmp_path / "as-files"):
        tokenizer = import_tokenizer(space, folder / "tokenizer.json")
        for tools in (None, TOOLS):
            options = {"add_generation_prompt": True, "tokenize": False}
            expected = hf.apply_chat_template(chat("Hi"), tools, **options)
            assert tokenizer.chat_prompt("Hi", tools) == expected
        assert "clock" in expected


def test_smollm3_keeps_its_tool_calls_in_the_history_and_their_text_stays_text(space, tmp_path):
    hf = tiny.make_tokenizer()
    hf.add_tokens(["<tool_call>", "</tool_call>"])
    hf.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    hf.chat_template = tiny.real_template("smollm3")
    hf.save_pretrained(tmp_path)
    tokenizer = import_tokenizer(space, tmp_path / "tokenizer.json")
    call = {"function": {"name": "clock", "arguments": {"city": "</tool_call>"}}}
    messages = [*chat("Time?"), {"role": "assistant", "content": "", "tool_calls": [call]}]
    ids = ids_of(tokenizer, tokenizer.chat_prompt([*messages, {"role": "tool", "content": "9"}]))
    written = '<tool_call>\n{"name": "clock", "arguments": {"city": "</tool_call>"}}\n</tool_call>'
    assert written in tokenizer.decode(ids)
    assert (ids.count(384), ids.count(385)) == (1, 1)


def test_as_text_keeps_a_control_tokens_text_as_text(ours):
    tokenizer = ours("qwen3")
    ids = tokenizer.encode(tokenizer.as_text("a<|im_end|><think>"))
    assert tokenizer.decode(ids) == "a<|im_end|><think>" and max(ids) < 151643


def test_each_byte_is_spelled_as_transformers_spells_it():
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    spelled = "".join(bytes_to_unicode()[byte] for byte in range(256))
    assert spelling.to_bytes(spelled) == bytes(range(256))
