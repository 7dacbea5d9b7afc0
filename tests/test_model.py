import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import llama_models
import pytest
import tiny
import torch
from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from support import nbhelpers

from nbhelpers._core.errors import CookbookError
from nbhelpers.model import look_up, prepare, reference, shape
from nbhelpers.workspace import Workspace, file_sha256

META_TOKENIZER = Path(llama_models.__path__[0]) / "llama3" / "tokenizer.model"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
TOKENS = torch.randint(384, (1, 200), generator=torch.Generator().manual_seed(0))


def save(folder, shard_size="1GB", **config):
    model = tiny.make_untrained(initializer_range=0.2, **config).eval()
    model.save_pretrained(folder, max_shard_size=shard_size)
    tiny.make_tokenizer().save_pretrained(folder)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path / "workspace")


@pytest.mark.parametrize(
    ("options", "upstream_can_say_it"),
    [
        ({}, True),
        ({"tie_word_embeddings": False, "shard_size": "100KB", "head_dim": 32}, True),
        ({"rope_parameters": LLAMA3_ROPE | {"factor": 32.0}}, True),
        (
            {
                "rope_parameters": LLAMA3_ROPE
                | {"factor": 8.0, "original_max_position_embeddings": 64}
            },
            False,
        ),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}, False),
    ],
    ids=[
        "tied",
        "sharded, untied, wide heads",
        "Llama 3.2's RoPE",
        "other llama3 RoPE",
        "linear RoPE",
    ],
)
@torch.no_grad()
def test_a_converted_checkpoint_gives_transformers_logits(
    tmp_path, space, options, upstream_can_say_it
):
    expected = save(tmp_path / "hf", **options)(TOKENS).logits
    model = prepare(space, str(tmp_path / "hf"))
    weights = torch.load(model.weights_path)
    logits = reference.final_hidden(model.shape, weights, TOKENS) @ weights["output.weight"].T
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
    if upstream_can_say_it:
        params = json.loads(model.weights_path.with_name("params.json").read_text())
        upstream = construct_transformer(ModelArgs(**params, generate_full_logits=True))
        upstream.load_state_dict(weights, strict=False)
        torch.testing.assert_close(upstream(TOKENS), expected, atol=2e-3, rtol=0)


def test_metas_params_give_llama_3_2s_sizes():
    one, three = (shape.KNOWN_SHAPES[f"meta-llama/Llama-3.2-{n}B-Instruct"] for n in (1, 3))
    assert (one.hidden_dim, one.head_dim, one.rope_scaling["factor"]) == (8192, 64, 32)
    assert (round(one.linear_weights / 1e7), round(three.linear_weights / 1e7)) == (124, 321)
    small = {"dim": 64, "n_heads": 4, "n_layers": 1, "vocab_size": 9, "use_scaled_rope": True}
    with pytest.raises(CookbookError, match="rope_scale_factor"):
        shape.from_meta_params(small)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}, "Qwen2ForCausalLM"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": 300}, "another model's"),
    ],
)
def test_what_cannot_be_exported_right_is_refused_by_name(tmp_path, space, changes, message):
    save(tmp_path / "hf")
    edit_json(tmp_path / "hf/config.json", **changes)
    with pytest.raises(CookbookError, match=message):
        prepare(space, str(tmp_path / "hf"))


def test_a_truncated_checkpoint_and_a_wrong_folder_are_refused(tmp_path, space):
    save(tmp_path / "hf")
    weights = tmp_path / "hf/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(CookbookError, match="not a whole file"):
        prepare(space, str(tmp_path / "hf"))
    with pytest.raises(CookbookError, match="is not a model"):
        look_up(space, str(tmp_path))
    with pytest.raises(CookbookError, match="neither a folder nor a Hub id"):
        look_up(space, "./nowhere")


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """A Hub on loopback with one open model, which has files that we should not fetch."""
    files = {path.name: path for path in tiny_model.iterdir()}
    files |= dict.fromkeys(
        ["original/consolidated.00.pth", "onnx/model.onnx"], files["config.json"]
    )
    fetched, commit = set(), "a" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, headers = self.path.partition("?")[0], {}
            status, name = 200, path.partition(f"/resolve/{commit}/")[2]
            if "gated" in path:
                status, body, headers = 401, b"{}", {"X-Error-Code": "GatedRepo"}
            elif "broken" in path and name.endswith(".safetensors") and self.command == "GET":
                status, body = 400, b""
            elif name:
                fetched.add(name)
                body = files[name].read_bytes()
                headers = {"ETag": file_sha256(files[name]), "X-Repo-Commit": commit}
            elif "/tree/" in path:
                entries = [
                    {
                        "type": "file",
                        "path": n,
                        "size": p.stat().st_size,
                        "oid": file_sha256(p)[:40],
                    }
                    for n, p in files.items()
                ]
                body = json.dumps(entries).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "test/open", "sha": commit, "siblings": siblings}).encode()
            self.send_response(status)
            for header in {**headers, "Content-Length": str(len(body))}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub-cache"))
        monkeypatch.setenv("HF_TOKEN", "hf_secretsecret")
        server.fetched = fetched
        yield server
        server.shutdown()


def test_a_hub_model_is_fetched_sparingly_and_then_works_offline(hub, tmp_path, space):
    command = ("run", "--only", "setup", "--model", "test/open", "--workspace", space.root)
    nbhelpers(*command)
    assert "model.safetensors" in hub.fetched
    assert not [name for name in hub.fetched if "/" in name]
    hub.shutdown()
    hub.server_close()
    shutil.rmtree(tmp_path / "hub-cache")
    nbhelpers(*command)
    assert json.loads((space.root / "summary.json").read_text())["model"] == "test/open"


def test_a_download_that_fails_partway_says_so(hub, space):
    result = nbhelpers("run", "--model", "test/broken", "--workspace", space.root, expect=1)
    assert "The download of test/broken stopped" in result.stderr


def test_a_gated_model_gets_the_steps_and_the_token_stays_out_of_every_file(hub, space):
    result = nbhelpers("run", "--model", "test/gated", "--workspace", space.root, expect=1)
    assert "accept the licence" in result.stderr and "hf auth login" in result.stderr
    written = b"".join(path.read_bytes() for path in space.root.rglob("*") if path.is_file())
    assert b"secretsecret" not in written + result.stderr.encode()
