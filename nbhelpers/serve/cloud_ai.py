"""Llama 3.2 3B on Qualcomm Cloud AI 100 cards, through Qualcomm's fork of vLLM."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbhelpers._core import process
from nbhelpers._core.checklist import Check
from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError, unknown_name
from nbhelpers.serve import archive
from nbhelpers.serve.launch import LOOPBACK, Server
from nbhelpers.workspace import Json, Workspace

# A QPC is a model compiled for the card. These values are fixed in it.
QPC: Json = json.loads((Path(__file__).parents[1] / "data" / "cloud_ai_100.json").read_bytes())
PROGRAM_FILE = "programqpc.bin"
ONNX_BYTES = 13e9  # not published: 3.2 billion weights of 4 bytes
_UNPARSEABLE = re.compile(r"[\s:=,|]")  # vLLM splits --override-qaic-config on these


def cards(system_root: Path = Path("/")) -> list[int]:
    """Ids of the accelerators that the qaic driver owns. Other vendors' show in /dev/accel too."""
    found = []
    for node in (system_root / "dev/accel").glob("accel[0-9]*"):
        driver = system_root / "sys/class/accel" / node.name / "device/driver"
        if not driver.exists() or driver.resolve().name == "qaic":
            found.append(int(node.name.removeprefix("accel")))
    return sorted(found)


def examine(vllm_python: str, needed: bool = True, system_root: Path = Path("/")) -> list[Check]:
    ids, tool = cards(system_root), system_root / "opt/qti-aic/tools/qaic-util"
    report = process.run([tool, "-q"], timeout=60, show=False).text if tool.is_file() else ""
    ready = len(re.findall(r"Status\s*:\s*Ready", report))
    finds_vllm = "import importlib.util as u, sys; sys.exit(not u.find_spec('vllm'))"
    try:
        has_vllm = (
            process.run([_users_own(vllm_python), "-c", finds_vllm], show=False).exit_code == 0
        )
    except CookbookError:
        has_vllm = False
    count = QPC["devices"]
    checks = [
        Check("cards", f"{len(ids)} in /dev/accel", len(ids) >= count, f"This QPC needs {count}."),
        Check(
            "SDK",
            f"qaic-util reports {ready} ready" if tool.is_file() else "no qaic-util",
            ready >= count,
            f"Install the Cloud AI Platform and Apps SDKs {QPC['sdk']}, and join the group qaic.",
        ),
        Check(
            "vLLM",
            "found" if has_vllm else "missing",
            has_vllm,
            "Install Qualcomm's fork from the Apps SDK, and set vllm_python to its Python.",
        ),
    ]
    return [replace(check, needed=needed) for check in checks]


def _users_own(python: str) -> str:
    """By the user's PATH: commands that we start would find this environment's Python first."""
    return shutil.which(python) or python


def start(workspace: Workspace, command: list[str], port: int) -> Server:
    argv, env = [_users_own(command[0]), *command[1:]], {"PATH": os.environ["PATH"]}
    return Server(argv, port, workspace.new_log("vllm"), timeout=1800, env=env)


def download(workspace: Workspace, kind: str = "qpc") -> Path:
    size = QPC["qpc_bytes"] if kind == "qpc" else ONNX_BYTES
    return archive.fetch(workspace, QPC[f"{kind}_url"], size).folder


def find_qpc(folder: str | Path) -> Path:
    """The folder with the compiled program, by a path that vLLM can parse."""
    found = sorted(path.parent.resolve() for path in Path(folder).expanduser().rglob(PROGRAM_FILE))
    if len(found) != 1:
        listing = ", ".join(map(shorten, found)) or "none"
        raise CookbookError(
            f"{shorten(folder)} should hold one {PROGRAM_FILE}, and has: {listing}. "
            "Set qpc_path to the folder of the one to serve."
        )
    if not _UNPARSEABLE.search(str(found[0])):
        return found[0]
    link = Path(tempfile.mkdtemp(prefix="nbhelpers-")) / "qpc"
    link.symlink_to(found[0])
    return link


def vllm_command(
    qpc_path: str | Path,
    port: int,
    device_ids: Sequence[int] = (),
    python: str = "python3",
    **wanted: object,
) -> list[str]:
    """The server's command. `wanted` may restate the QPC's values, and is refused if it differs."""
    for name, value in wanted.items():
        if name not in QPC:
            raise unknown_name("QPC setting", name, QPC)
        if value != QPC[name]:
            raise CookbookError(
                f"{name} is compiled into this QPC as {QPC[name]}, so it cannot be {value}. "
                "For another value, compile a new QPC from the ONNX archive."
            )
    ids = list(device_ids) or (cards() or list(range(QPC["devices"])))[: QPC["devices"]]
    if len(set(ids)) != QPC["devices"] or len(ids) != QPC["devices"]:
        raise CookbookError(f"This QPC is split over exactly {QPC['devices']} devices, not {ids}.")
    if _UNPARSEABLE.search(str(qpc_path)):
        raise CookbookError("vLLM cannot parse a qpc_path with a space or any of : = , | in it.")
    # No brackets around the lists: vLLM drops a bracketed one with only a warning.
    steps = ",".join(map(str, QPC["context_steps"]))
    overrides = (
        f"num_cores:{QPC['cores_per_device']} qpc_path:{qpc_path} ccl_enabled:True "
        f"comp_ctx_lengths_prefill={steps} comp_ctx_lengths_decode={steps}"
    )
    flags = {
        "host": LOOPBACK,  # vLLM's default is every interface
        "port": port,
        "model": QPC["model"],
        "device-group": ",".join(map(str, ids)),
        "max-model-len": QPC["context_length"],
        "max-seq-len-to-capture": QPC["prefill_chunk"],
        "max-num-seqs": QPC["batch_size"],
        "quantization": QPC["precision"],
        "kv-cache-dtype": QPC["kv_cache"],
        "override-qaic-config": overrides,
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    return [python, "-m", "vllm.entrypoints.openai.api_server", *words]
