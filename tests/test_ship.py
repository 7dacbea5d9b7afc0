"""From an adapter and chats to a bundle; and what 09 refuses."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest
import tiny
from support import TINY, last_executed, nbhelpers, outputs_of

from nbhelpers import CookbookError, export
from nbhelpers.compare import results
from nbhelpers.notes import Notes, notebook_path
from nbhelpers.workspace import Workspace

CELLS = {
    c.id: c.source for c in nbformat.read(notebook_path("ship"), 4).cells if c.cell_type == "code"
}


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
    example = re.search(r"```python\n(.*?)```", (bundle / "README.md").read_text(), re.S)[1]
    script = f"import sys; sys.modules['nbhelpers'] = None\n{example}"
    said = subprocess.check_output([sys.executable, "-I", "-c", script, tiny.QUESTION], cwd=bundle)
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


def test_06_counts_whole_answers_and_says_that_they_were_calibrated_on(shipped):
    figures = json.loads((shipped / "workspace/summary.json").read_text())["quality"]["calibrated"]
    assert (figures["answers"], figures["calibrated_on"]) == (21, 21)
    shown = outputs_of(last_executed(shipped / "workspace", "06_quality"))
    assert "was calibrated on 21 of these answers" in shown
    changed = 21 - int(figures["same_answers"])
    assert f"changed {changed} of 21 answers" in shown and changed < 21
    assert len(re.findall(r"<td[^>]*>chats.jsonl, line \d+", shown)) == changed


@pytest.fixture
def ship(workspace, tmp_path):
    """Run 09's cells in this process, as far as `until`, leaving out those that run the model."""

    def run(until="write-code", **parameters):
        variables = {}
        for name, source in CELLS.items():
            if name != "own-check-code":
                exec(source, variables)
            if name == "parameters":
                variables |= {"workspace": workspace.root, "bundle": tmp_path / "b"} | parameters
            if name == "trial-code":
                variables["hold_a_chat"] = lambda draft: []
            if name == until:
                return variables

    return run


def test_only_an_untouched_bundle_is_replaced(ship, tmp_path):
    folder = ship()["folder"]
    (folder / "xnnpack.pte").write_bytes(b"damaged")
    ship(backends="xnnpack")
    assert (folder / "xnnpack.pte").stat().st_size > 1000 and not (folder / "vulkan.pte").exists()
    (tmp_path / "site").mkdir()
    for mine in (folder / "notes.txt", folder / "README.md", tmp_path / "site/manifest.json"):
        mine.write_text('{"files": {}}')
        with pytest.raises(CookbookError, match=f"{mine.name} would be lost"):
            ship(bundle=mine.parent)
        assert mine.read_text() == '{"files": {}}'
        mine.unlink()
    assert not list(tmp_path.glob(".*partial"))


def test_a_damaged_file_is_not_shipped(ship, notes, tmp_path):
    path = notes.programs()[0].path
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CookbookError, match="damaged"):
        ship()
    assert not (tmp_path / "b").exists()


def test_a_failure_on_a_phone_stands_until_that_phone_passes(ship, notes, tmp_path):
    def run_04(run_id, time, check):
        run, note = Notes(notes.workspace, run_id), notes.get("deploy")
        row = note["facts"]["runs"][0] | {"backend": "vulkan", "target": "SERIAL7", "check": check}
        run.put("export", notes.get("export"))
        run.put("deploy", note | {"time": time, "facts": {"runs": [row]}})

    run_04("first", "2020", "failed")
    with pytest.raises(CookbookError, match=r"vulkan\.pte failed its check in 04_deploy"):
        ship()
    assert not (tmp_path / "b").exists()
    assert list(ship("manifest-whole", backends="xnnpack")["programs"]) == ["xnnpack.pte"]
    run_04("second", "2021", "passed")
    manifest = ship("manifest-whole")["manifest"]
    assert manifest["programs"]["vulkan.pte"]["check"] == "passed"
    assert "SERIAL7" not in json.dumps(manifest)


def test_a_file_that_failed_in_07_is_not_shipped(ship, notes):
    place = {"program_sha256": notes.programs()[1].sha256, "target": "host", "measurement_id": "m"}
    samples = [results.new_sample(**place, check=check) for check in ("failed", "passed")]
    results.append(results.path_in(notes.workspace), samples)
    with pytest.raises(CookbookError, match=r"xnnpack\.pte failed its check in 07_compare"):
        ship()


def test_a_failure_through_the_server_is_credited_to_08(ship, notes):
    place = {"program_sha256": notes.programs()[1].sha256, "target": "host", "measurement_id": "m"}
    sample = results.new_sample(**place, check="failed", concurrency=2)
    results.append(results.path_in(notes.workspace), [sample])
    with pytest.raises(CookbookError, match=r"xnnpack\.pte failed its check in 08_serve"):
        ship()


def test_no_release_is_claimed_for_a_file_from_elsewhere(ship, notes, tmp_path):
    own, space = notes.programs()[1], Workspace(tmp_path / "elsewhere")
    foreign = export.adopt(space, str(own.path), str(own.tokenizer.path))
    Notes(space).put("export", {"facts": {"programs": [foreign.artifact.place]}})
    assert ship("readme-code", workspace=space.root)["manifest"]["runtime"]["release"] is None
    assert ship("readme-code")["manifest"]["runtime"]["release"] == "1.5.1"


def test_the_readme_warns_of_old_runtimes_and_of_tokenizers_only_where_it_must(ship, notes):
    warnings = ("prompt of over 32 tokens", "C++ tokenizer cannot be trusted")
    assert not [w for w in warnings if w in ship("readme-code")["readme"]]
    gpu = notes.programs()[0]
    for artifact, change in (
        (gpu.artifact, {"contents": gpu.contents | {"narrowest_gpu_layer": 32}}),
        (gpu.tokenizer.artifact, {"runner_reads_ids": True}),
    ):
        record = artifact.record | {"facts": artifact.facts | change}
        (artifact.folder / "record.json").write_text(json.dumps(record))
    readme = ship("readme-code")["readme"]
    assert all(warning in readme for warning in warnings)
