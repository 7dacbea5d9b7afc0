"""From an adapter and chats to a bundle; and what 09 refuses."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import tiny
from hypothesis import given, strategies
from markdown_it import MarkdownIt
from support import ROOT, TINY, last_executed, nbhelpers, outputs_of

from nbhelpers import CookbookError, export
from nbhelpers.compare import results, verdicts
from nbhelpers.model import check_app_tokenizer, import_tokenizer, prepare
from nbhelpers.model.chats import Chat
from nbhelpers.model.control import BREAK
from nbhelpers.model.feature import as_messages
from nbhelpers.notes import Notes, users_feature
from nbhelpers.run import evidence
from nbhelpers.run.verdicts import Verdict
from nbhelpers.ship import CheckResult, Shipment, Trial, require_free, write_bundle
from nbhelpers.ship.chat_format import find_chat_format
from nbhelpers.ship.readme import FILES, as_code
from nbhelpers.ship.shipment import TRIAL_KIND
from nbhelpers.ship.tokenizer_files import write_tokenizer_files
from nbhelpers.step import Step
from nbhelpers.workspace import Workspace

BOTH = ["vulkan", "xnnpack"]


@pytest.fixture(scope="module")
def shipped(made_once, tiny_adapter):
    """A folder with `workspace` and `bundle`, after 01, 02, 03, 06, 07 and 09. Read-only."""

    def run(folder):
        folder.mkdir(exist_ok=True)
        pairs = [(tiny.QUESTION, tiny.ADAPTED_ANSWER), *tiny.NUMBERS.items()] * 5
        records = [json.dumps({"instruction": q, "output": a}) for q, a in pairs]
        (folder / "chats.jsonl").write_bytes("\r\n\r\n".join(records).encode("utf-8-sig"))
        given = {"calibration_text": "chats.jsonl", "text_file": "chats.jsonl", "recipes": []}
        given |= {"max_answers": 21, "repeats": 1, "prompt_lengths": 16, "generation_length": 8}
        (folder / "p.yaml").write_text(json.dumps(given | {"max_new_tokens": 48}))
        steps = ["--only", "setup,export,build,quality,compare,ship"]
        nbhelpers("run", "--model", tiny_adapter, *steps, "-f", "p.yaml", *TINY, cwd=folder)

    return made_once("shipped", run)


def test_the_bundle_gives_the_adapters_answer_without_nbhelpers(shipped, tmp_path):
    bundle = shutil.copytree(shipped / "bundle", tmp_path / "élsewhere")
    without = "import runpy, sys; sys.modules['nbhelpers'] = None; del sys.argv[0]"
    script = f"{without}; runpy.run_path(sys.argv[0], run_name='__main__')"
    said = subprocess.check_output(
        [sys.executable, "-Ic", script, bundle / "chat.py", tiny.QUESTION]
    )
    assert said.decode().strip() == tiny.ADAPTED_ANSWER
    chat = json.loads((shipped / "workspace/summary.json").read_text())["ship"]["chat"]
    assert [turn["role"] for turn in chat] == ["user", "assistant"] * 2
    assert chat[1]["content"] == tiny.ADAPTED_ANSWER


def test_the_manifest_is_true_and_the_tokenizer_is_the_models_own(shipped, tiny_model):
    bundle = shipped / "bundle"
    manifest = json.loads((bundle / "manifest.json").read_text())
    hashes = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in bundle.iterdir()}
    del hashes["manifest.json"]
    assert {name: each["sha256"] for name, each in manifest["files"].items()} == hashes
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (bundle / name).read_bytes() == (tiny_model / name).read_bytes()
    config = json.loads((bundle / "tokenizer_config.json").read_text())
    assert config["chat_template"] == '{% set bos_token = "<|begin|>" %}' + tiny.TEMPLATE
    gpu, cpu = (manifest["programs"][name] for name in ("vulkan.pte", "xnnpack.pte"))
    assert (gpu["check"], gpu["checks"], gpu["quality"]) == ("unchecked", [], None)
    assert (cpu["check"], cpu["context_length"], cpu["quality"]["answers"]) == ("passed", 256, 21)
    assert [each["by"] for each in cpu["checks"]] == ["07_compare", "09_ship"]
    assert manifest["tokenizer"]["stop_ids"] == [1]
    assert cpu["prompt_cache"] and gpu["prompt_cache"]
    for name in ("Chat.kt", "chat.ts", "chat.py"):
        assert (bundle / name).read_bytes() == (FILES / name).read_bytes()
    assert require_free(bundle) == bundle


def test_the_tokenizer_was_proved_on_the_users_chats_and_the_readme_says_what_ran(shipped):
    readme = (shipped / "bundle/README.md").read_text()
    assert "of which 21 were the model's own chats" in readme
    assert 'implementation("org.pytorch:executorch-android-vulkan:1.5.1")' in readme
    assert "None of them has run on a phone" in readme
    assert "Calibration read some of these chats" in readme
    assert "`vulkan.pte`: **unchecked. Nothing has run it.**" in readme
    checks = json.loads((shipped / "workspace/summary.json").read_text())["ship"]["checks"]
    assert checks == {"vulkan.pte": "unchecked", "xnnpack.pte": "passed"}


def test_the_manifest_keeps_every_key_of_the_older_one(shipped, tmp_path):
    shutil.unpack_archive(ROOT / "tests/bundle-0.3.tar.xz", tmp_path, filter="data")

    def assert_kept(older, newer):
        for key, value in older.items():
            assert key in newer
            if isinstance(value, dict):
                assert_kept(value, newer[key])

    paths = [folder / "bundle/manifest.json" for folder in (tmp_path, shipped)]
    older, newer = (json.loads(path.read_bytes()) for path in paths)
    assert_kept(older, newer)
    assert newer["format"] == 1


def test_06_counts_whole_answers_and_says_that_they_were_calibrated_on(shipped):
    figures = json.loads((shipped / "workspace/summary.json").read_text())["quality"]["calibrated"]
    assert (figures["answers"], figures["calibrated_on"]) == (21, 21)
    shown = outputs_of(last_executed(shipped / "workspace", "06_quality"))
    assert "was calibrated on 21 of these answers" in shown
    same, right = figures["same_answers"], round(21 * figures["exact_match"])
    assert f"{right} right. It gave {same} of the float model's 21 answers" in shown and same > 0
    marks = re.findall(r"(?s)<td[^>]*>chats.jsonl, line \d+.*?>(True|False)</td>", shown)
    assert marks == ["False"] * (21 - right) + ["True"] * right


def write(contents, folder, judge=None, **trial):
    """Without a judge, only the GPU's file is written, since nothing need run then."""
    if not judge:
        contents = replace(contents, programs=contents.programs[:1])
    return write_bundle(folder, contents, judge, Trial(**trial))


def plant(notes, check, *, file=0, **changes):
    """Record a verdict on a phone's chat."""
    sha256, occasion = notes.programs()[file].sha256, os.urandom(4).hex()
    entry = evidence.Evidence(sha256, "SERIAL7", "Acme One", "llama_main", "chat", check)
    entry = replace(entry, by="04_deploy", occasion=occasion, prompt="Why so?", new_tokens=8)
    evidence.append(notes.workspace, [replace(entry, **changes)])


def test_a_damaged_file_is_not_shipped(notes):
    path = notes.programs()[0].path
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CookbookError, match="damaged"):
        Shipment(notes, BOTH)


def test_a_failure_on_a_phone_stands_until_that_phone_passes_the_same_check(notes, tmp_path):
    plant(notes, "failed")
    plant(notes, "passed", target="SERIAL8")
    plant(notes, "passed", prompt="Why?")
    with pytest.raises(CookbookError, match=r"vulkan\.pte failed its check in 04_deploy"):
        Shipment(notes, BOTH)
    assert list(Shipment(notes, ["xnnpack"]).programs) == ["xnnpack.pte"]
    plant(notes, "passed")
    bundle = Shipment(notes, ["vulkan"]).write(tmp_path / "b", Trial([tiny.QUESTION], 8))
    assert bundle.checks == {"vulkan.pte": "passed"}
    assert not [path for path in bundle.folder.iterdir() if b"SERIAL" in path.read_bytes()]


def test_a_failure_of_09s_own_check_stands_until_09_repeats_it(notes):
    plant(notes, "failed", by="09_ship")
    shipment = Shipment(notes, BOTH)
    with pytest.raises(CookbookError, match=r"vulkan\.pte failed its check in 09_ship"):
        shipment.contents()


def test_a_failed_chat_from_the_bundle_is_not_cleared_by_another_chat(notes, tmp_path):
    host = {"target": "host", "device": "host", "by": "09_ship", "kind": TRIAL_KIND}
    plant(notes, "failed", file=1, **host)
    with pytest.raises(CookbookError, match=r"xnnpack\.pte failed its check in 09_ship"):
        Shipment(notes, BOTH, cpu_threads=1).write(tmp_path / "b", Trial([tiny.QUESTION], 8))
    assert not list(tmp_path.glob("*b*"))


def test_a_file_that_failed_in_07_is_not_shipped(notes):
    place = {"program_sha256": notes.programs()[1].sha256, "target": "host", "measurement_id": "m"}
    samples = [results.new_sample(**place, check=check) for check in ("failed", "passed")]
    results.append(results.path_in(notes.workspace), samples)
    with pytest.raises(CookbookError, match=r"xnnpack\.pte failed its check in 07_compare"):
        Shipment(notes, BOTH)


def test_a_failure_through_the_server_is_credited_to_08(notes):
    place = {"program_sha256": notes.programs()[1].sha256, "target": "host", "measurement_id": "m"}
    sample = results.new_sample(**place, check="failed", concurrency=2)
    results.append(results.path_in(notes.workspace), [sample])
    with pytest.raises(CookbookError, match=r"xnnpack\.pte failed its check in 08_serve"):
        Shipment(notes, BOTH)


@pytest.mark.parametrize("verdict", ["worse", "cannot tell"])
def test_nothing_is_shipped_until_a_gate_that_did_not_pass_does(notes, verdict):
    record = verdicts.GateRecord(notes.programs()[0].sha256, "Acme One", verdict)
    verdicts.record_gate(notes.workspace, [record])
    for backends in (BOTH, ["xnnpack"]):
        with pytest.raises(CookbookError, match="did not pass the gate on Acme One"):
            Shipment(notes, backends)
    verdicts.record_gate(notes.workspace, [replace(record, verdict="passed")])
    assert len(Shipment(notes, BOTH).programs) == 2


def test_a_gate_that_failed_only_in_its_note_stops_shipping_too(notes):
    notes.put("compare", {"facts": {"problem": "Decode is slower."}})
    with pytest.raises(CookbookError, match="Decode is slower"):
        Shipment(notes, BOTH)


@pytest.mark.parametrize("step", ["setup", "export", "deploy", "quality", "compare"])
def test_nothing_is_shipped_after_a_step_that_did_not_finish(notes, step):
    Step(step, {"workspace": notes.workspace.root})
    with pytest.raises(CookbookError, match=rf"0\d_{step}"):
        Shipment(notes, BOTH)


def test_the_manifest_says_which_file_was_faster_where(notes):
    files = {program.backend: program.sha256 for program in notes.programs()}
    for device, backend in (("Acme One", "xnnpack"), ("Acme Two", "")):
        verdicts.record_choice(notes.workspace, verdicts.Choice(device, files, backend, "So.", {}))
    faster = Shipment(notes, BOTH).contents().faster
    assert {each.on: each.file for each in faster} == {"Acme One": "xnnpack.pte", "Acme Two": None}
    assert not Shipment(notes, ["vulkan"]).contents().faster


def test_no_release_is_claimed_for_a_file_from_elsewhere(notes, tmp_path):
    own, space = notes.programs()[0], Workspace(tmp_path / "elsewhere")
    foreign = export.adopt(space, str(own.path), str(own.tokenizer.path))
    Notes(space).put("export", {"facts": {"programs": [foreign.artifact.place]}})
    bundle = write(Shipment(Notes(space), BOTH).contents(), tmp_path / "b")
    assert bundle.manifest.runtime.release is None
    assert Shipment(notes, BOTH).contents().versions["executorch"] == "1.5.1"


def test_a_changed_licence_reaches_the_bundle(notes, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / tiny_model.name)
    exported = notes.get("export")
    for licence in ("mit", "cc-by-nc-4.0"):
        (model / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
        notes.put(
            "setup", {"facts": {"model": prepare(notes.workspace, str(model)).artifact.place}}
        )
        notes.put("export", exported)
        assert Shipment(notes, BOTH).contents().licence == licence


def test_a_file_given_as_pte_has_its_own_models_licence(notes, tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    (other / "README.md").write_text("---\nlicense: mit\n---\n")
    exported = notes.get("export")
    notes.put("setup", {"facts": {"model": prepare(notes.workspace, str(other)).artifact.place}})
    notes.put("export", exported)
    assert Shipment(notes, BOTH).contents().licence is None
    notes.drop("setup")
    assert Shipment(notes, BOTH).contents().licence is None


def test_nothing_from_a_models_repository_runs(notes, tiny_model, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    licence = f"Credit us like this:\n```python\n{code}\n```\n"
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "tokenizer_config.json").read_bytes())
    config["auto_map"] = {"AutoTokenizer": [None, "theirs.Tokenizer"]}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "theirs.py").write_text(code)
    tokenizer = import_tokenizer(notes.workspace, model / "tokenizer.json")
    contents = Shipment(notes, ["xnnpack"], system_prompt="Be brief.").contents()
    contents = replace(contents, tokenizer=tokenizer, licence=licence, base_model="acme/base")
    asked = []

    def judge(answers):
        asked.extend(prompt for prompt, _ in answers)
        return [Verdict("passed")] * len(answers)

    folder = write(contents, tmp_path / "b", judge, questions=["What is <|end|>?"]).folder
    assert not (tmp_path / "ran").exists()
    assert "auto_map" not in (folder / "tokenizer_config.json").read_text()
    assert json.loads((folder / "manifest.json").read_bytes())["licence"] == licence
    readme = (folder / "README.md").read_text()
    assert "`acme/base`" in readme and code in readme
    assert not [block for block in MarkdownIt().parse(readme) if block.info == "python"]
    assert asked == [tokenizer.chat_prompt(as_messages("Be brief.", ["What is <|end|>?"]))]


@given(strategies.text("` \n<>[]()!*#a", min_size=1).filter(str.strip))
def test_anothers_text_stays_text_in_the_readme(text):
    _, paragraph, _ = MarkdownIt().parse(f"It is {as_code(text)}.")
    assert [part.type for part in paragraph.children] == ["text", "code_inline", "text"]
    assert paragraph.children[1].content.split() == text.split()


def test_a_rambling_first_answer_leaves_room_for_the_trials_second(notes, tmp_path):
    questions = [f"150. {tiny.STORY}", "?" * 135]  # a token each
    bundle = write(
        Shipment(notes, ["xnnpack"]).contents(),
        tmp_path / "b",
        lambda answers: [Verdict("unchecked")] * len(answers),
        questions=questions,
        max_new_tokens=1000,
    )
    assert [turn["content"] for turn in bundle.chat[::2]] == questions
    assert bundle.chat[1]["cut_short"] == "token_limit"


def test_a_shipment_reads_each_file_of_chats_once(notes, tmp_path, monkeypatch):
    (tmp_path / "chats.jsonl").write_text('{"instruction": "Hi", "output": "Ho"}')
    given = {"text_file": str(tmp_path / "chats.jsonl")}
    notes.put("quality", {"parameters": given, "facts": {}})
    read = Mock(wraps=users_feature.read_text_or_chats)
    monkeypatch.setattr(users_feature, "read_text_or_chats", read)
    shipment = Shipment(notes, BOTH)
    assert (shipment.feature.question(), len(shipment.contents().chats)) == ("Hi", 1)
    assert read.call_count == 1


def test_after_any_failure_the_earlier_bundle_is_as_it_was(notes, tmp_path):
    contents = Shipment(notes, BOTH).contents()
    folder = write(contents, tmp_path / "out/b").folder
    before = {path: path.read_bytes() for path in folder.iterdir()}
    gpu, failed = contents.programs[0], CheckResult("failed", "host", None, "me")
    changes = {
        "failed its check": {"programs": [replace(gpu, checks=[failed])]},
        "copy of vulkan.pte is damaged": {"programs": [replace(gpu, sha256="0")]},
        "system prompt and the first question have": {"system_prompt": "Be brief. " * 100},
        "answer is wrong.*garbage": {},
    }
    for message, change in changes.items():
        with pytest.raises(CookbookError, match=message):
            write(
                replace(contents, **change), folder, lambda _: [Verdict("failed", reason="garbage")]
            )
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
        assert list(folder.parent.iterdir()) == [folder]


def test_the_system_prompt_is_the_one_that_all_chats_share(notes, tmp_path):
    def shipment(system_prompts, **given):
        records = [{"system": each, "instruction": "Hi", "output": "Ho"} for each in system_prompts]
        (tmp_path / "chats.json").write_text(json.dumps(records))
        parameters = {"text_file": str(tmp_path / "chats.json")}
        notes.put("quality", {"facts": {}, "parameters": parameters})
        return Shipment(notes, BOTH, **given)

    assert shipment(["Be brief."] * 2).contents().system_prompt == "Be brief."
    assert shipment(["Be brief."], system_prompt="Mine.").contents().system_prompt == "Mine."
    assert shipment(["Be brief.", "Be kind."]).feature.system_prompt == ""
    assert shipment(["Be brief.", ""]).feature.system_prompt == ""


def changed_tokenizer(tiny_model, folder, change=None, template=None):
    model = shutil.copytree(tiny_model, folder / "model")
    stored = json.loads((model / "tokenizer.json").read_bytes())
    if change:
        change(stored)
    (model / "tokenizer.json").write_text(json.dumps(stored))
    if template:
        (model / "chat_template.jinja").write_text(template)
    return import_tokenizer(Workspace(folder / "workspace"), model / "tokenizer.json")


def test_a_tokenizer_that_the_runtime_misreads_is_shipped_in_a_form_that_it_reads(
    tiny_model, tmp_path
):
    nfc = {"normalizer": {"type": "NFC"}}
    tokenizer = changed_tokenizer(tiny_model, tmp_path, lambda stored: stored.update(nfc))
    chats = [Chat("mine", as_messages("", ["ñandú", "café"]))]
    assert not check_app_tokenizer(tokenizer, tokenizer.path, ["ñandú"]).passed
    proof = write_tokenizer_files(tokenizer, chats, tmp_path)
    assert (proof.is_models_own, proof.chats, proof.problem) == (False, 1, "")
    assert check_app_tokenizer(tokenizer, tmp_path / "tokenizer.json", ["ñandú"]).passed


def test_the_readme_warns_of_old_runtimes_and_of_tokenizers_only_where_it_must(
    notes, tiny_model, tmp_path
):
    def readme(contents):
        return (write(contents, tmp_path / "b").folder / "README.md").read_text()

    warnings = ("prompt of over 32 tokens", "C++ tokenizer cannot be trusted")
    contents = Shipment(notes, BOTH).contents()
    plain = readme(contents)
    assert not [warning for warning in warnings if warning in plain]
    narrow = replace(contents.programs[0], max_prompt_tokens_before_1_5=32)
    stripping = changed_tokenizer(
        tiny_model, tmp_path, lambda stored: stored["added_tokens"][2].update(rstrip=True)
    )
    warned = readme(replace(contents, programs=[narrow], tokenizer=stripping))
    assert all(warning in warned for warning in warnings)
    assert not {"Chat.kt", "chat.ts"} & {path.name for path in (tmp_path / "b").iterdir()}


REAL_TEMPLATES = ("llama3_2", "qwen2_5", "qwen3", "smollm2", "smollm3", "tinyllama", "mistral_v3")
MESSAGES = strategies.text(" \n\t\x1c\u3000aé1{", min_size=1).filter(str.strip)


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_the_chat_format_gives_a_real_templates_text(notes, name):
    tokenizer = notes.programs()[0].tokenizer
    tokenizer.path.with_name("chat_template.jinja").write_text(tiny.real_template(name))
    found = find_chat_format(tokenizer)
    assert found.takes_system_prompt or name == "mistral_v3"

    @given(strategies.lists(MESSAGES, min_size=6, max_size=6), strategies.booleans())
    def agrees(texts, with_system_prompt):
        system_prompt = texts[0] if with_system_prompt and found.takes_system_prompt else ""
        expected = tokenizer.chat_prompt(as_messages(system_prompt, texts[1:]))
        assert found.prompt(system_prompt, texts[1:]) == expected

    agrees()
    reasoned = ["Where to?", "<think>\nHmm.\n</think>\n\nGo.", "When?"]
    expected = tokenizer.chat_prompt(as_messages("", reasoned)).replace(BREAK, "")
    assert found.prompt("", reasoned) == expected


def test_a_template_that_strings_cannot_express_has_no_chat_format(notes):
    tokenizer = notes.programs()[0].tokenizer
    numbered = tiny.TEMPLATE.replace("m.content", "(loop.index | string) + ' ' + m.content")
    tokenizer.path.with_name("chat_template.jinja").write_text(numbered)
    assert find_chat_format(tokenizer) is None
