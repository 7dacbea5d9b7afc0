"""One call from a model in memory to a bundle."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from support import ROOT

import nbhelpers
from nbhelpers import CookbookError


def test_the_readmes_five_lines_ship_a_peft_model_in_memory_and_leave_it_trainable(
    tiny_adapter, tmp_path, monkeypatch, capsys, tmp_path_factory
):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert len(example.splitlines()) == 5
    tiny.make_tokenizer().save_pretrained(shutil.copytree(tiny_adapter, tmp_path / "lora_model"))
    monkeypatch.chdir(tmp_path)
    users_cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(users_cache))
    monkeypatch.delenv("NBHELPERS_TEMPLATES")
    with torch.enable_grad():
        exec(example, variables := {})
        assert torch.is_grad_enabled()
    bundle = variables["bundle"]
    assert bundle.checks == {"vulkan.pte": "unchecked", "xnnpack.pte": "passed"}
    assert bundle.chat[1]["content"] == tiny.ADAPTED_ANSWER
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle", "lora_model"]
    assert any("lora_A" in name for name in variables["model"].state_dict())
    progress = capsys.readouterr().err
    assert "Quantizing" in progress and "Exporting for vulkan" in progress
    kept = sorted(path for path in users_cache.glob("nbhelpers/**/*") if path.is_file())
    assert [path.name.partition("-")[0] for path in kept] == ["vulkan", "xnnpack"]  # templates


def test_it_takes_a_folder_options_and_a_list_of_chats(tiny_model, tmp_path):
    chats = [
        [
            {"role": "system", "content": "Spell."},
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
        for question, answer in [*tiny.NUMBERS.items()] * 6
    ]
    options = {"backends": ["xnnpack"], "context_length": 256, "kv_cache": "int8"}
    nbhelpers.export_model(tiny_model, tiny_model, tmp_path, calibration_text=chats, **options)
    text = (tmp_path / "manifest.json").read_text()
    (program,) = json.loads(text)["programs"].values()
    assert (program["recipe"], program["context_length"]) == ("calibrated int8", 256)
    assert program["check"] == "passed" and '"system_prompt": "Spell."' in text


def test_with_a_schema_and_no_chats_the_trials_json_is_whole(tiny_model, tmp_path):
    order = "The quick brown fox jumps over the lazy dog, twice"  # over 32 of this model's tokens
    schema = {"type": "object", "properties": {"order": {"const": order}}, "required": ["order"]}
    options = {"recipe": "lean", "backends": ["xnnpack"], "context_length": 256}
    bundle = nbhelpers.export_model(tiny_model, tiny_model, tmp_path, json_schema=schema, **options)
    assert (bundle.manifest.json_schema, bundle.checks) == (schema, {"xnnpack.pte": "passed"})
    for answer in bundle.chat[1::2]:
        assert json.loads(answer["content"]) == {"order": order} and "cut_short" not in answer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_lenght": 256}, "Did you mean 'context_length'"),
        ({"backends": ["vulcan"]}, "vulkan"),
        ({"backends": []}, "backends"),
        ({"calibration_text": "absent.txt"}, "absent.txt"),
        ({"folder": "."}, "would be lost|current folder"),
    ],
    ids=str,
)
def test_bad_input_is_refused_before_the_model_is_read(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(CookbookError, match=message):
        nbhelpers.export_model(object(), object(), **{"folder": "bundle"} | options)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, nbhelpers; print({'torch', 'pandas', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
