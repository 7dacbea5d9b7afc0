"""Llama 3.2 3B on Qualcomm Cloud AI 100 cards, through Qualcomm's fork of vLLM."""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nbhelpers._core import Check, CookbookError, process, shorten
from nbhelpers.serve import archive
from nbhelpers.serve.launch import LOOPBACK
from nbhelpers.workspace import Json, Workspace

# A QPC is a model compiled for the card. These values are fixed in it.
QPC: Json = json.loads((Path(__file__).parents[1] / "data" / "cloud_ai_100.json").read_bytes())
PROGRAM_FILE, QAIC_UTIL = "programqpc.bin", Path("/opt/qti-aic/tools/qaic-util")
_UNPARSEABLE = re.compile(r"[\s:=,|]")  # vLLM splits --override-qaic-config on these


def cards() -> list[int]:
    """Ids of the devices that are ready. One that is in error shows in /dev/accel all the same."""
    report = process.run([QAIC_UTIL, "-q"], timeout=60).stdout if QAIC_UTIL.is_file() else ""
    states = re.findall(r"^QID\s+(\d+).*?^\s*Status\s*:\s*(\w+)", report, re.M | re.S)
    return [int(qid) for qid, state in states if state == "Ready"]


def examine(vllm_python: str, needed: bool = True) -> list[Check]:
    ready, count, python = cards(), QPC["devices"], shutil.which(vllm_python)
    finds_vllm = ["-c", "import importlib.util as u, sys; sys.exit(not u.find_spec('vllm'))"]
    sdk = QAIC_UTIL.is_file()
    vllm = bool(python and process.run([python, *finds_vllm]).returncode == 0)
    more = f"This QPC needs {count}. Join the group qaic, and see `qaic-util -q`."
    install = f"Install the Cloud AI Platform and Apps SDKs {QPC['sdk']}."
    fork = "Set vllm_python to a Python that has Qualcomm's fork, or use its container."
    return [
        Check("cards", f"{len(ready)} ready", len(ready) >= count, more, needed),
        Check("SDK", "found" if sdk else "no qaic-util", sdk, install, needed),
        Check("vLLM", "found" if vllm else "missing", vllm, fork, needed),
    ]


def download(workspace: Workspace, kind: str = "qpc") -> Path:
    return archive.fetch(workspace, QPC[f"{kind}_url"]).folder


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
    qpc_path: str | Path, port: int, device_ids: Sequence[int] = (), python: str = "python3"
) -> list[str]:
    """The server's command. Its flags restate the QPC's values, so they cannot be chosen."""
    count, ready = QPC["devices"], cards()
    usable = ready if len(ready) >= count else None  # if not, `examine` says so
    ids = list(device_ids or (usable or range(count))[:count])
    if not len(set(ids)) == len(ids) == count or (usable and not {*ids} <= {*usable}):
        raise CookbookError(f"This QPC needs exactly {count} ready devices, not {ids}.")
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
