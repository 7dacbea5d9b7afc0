"""Runners: build `llama_main`, or take in one that was built elsewhere."""

import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from nbhelpers._core import checklist, upstream
from nbhelpers._core.checklist import Check
from nbhelpers._core.console import shorten
from nbhelpers._core.errors import CookbookError
from nbhelpers._core.locks import machine_lock
from nbhelpers.build import binary, source, tools
from nbhelpers.build.compile import default_jobs, run_commands
from nbhelpers.build.options import HOOK_FILE, Plan
from nbhelpers.export import Program
from nbhelpers.run.runner import BINARY, Runner
from nbhelpers.target import Host, Target
from nbhelpers.workspace import Artifact, Json, Workspace, digest, file_sha256, tool_versions

Runners = dict[str, Artifact]  # "plain", "tracing" or both


def build_runners(
    workspace: Workspace, platform: str, checkout: str = "", ndk: str = "", jobs: int = 0
) -> Runners:
    """A plain runner and a tracing one. With no `checkout`, the release is cloned if need be."""
    if not platform.startswith(("android-", "linux-")):
        raise CookbookError("A Vulkan runner for this computer needs Linux. Turn host_vulkan off.")
    on_android = platform.startswith("android-")
    found_ndk = tools.find_ndk(ndk) if on_android else None
    plans = {name: Plan(platform, name == "tracing", found_ndk) for name in ("plain", "tracing")}
    kept = {} if checkout or ndk else _kept_runners(workspace, platform)
    if len(kept) == 2:
        return kept
    toolchain = check_toolchain(platform, ndk, needed=True)
    given = any("release" not in artifact.record["inputs"] for artifact in kept.values())
    if given and not all(check.ok for check in toolchain):
        print(f"Using the {', '.join(kept)} runner that was given: this computer cannot build one.")
        return kept
    checklist.require(toolchain)
    folder = Path(checkout).expanduser().resolve() if checkout else source.fetch(workspace)
    checklist.require(source.check_source(folder))
    state = source.fingerprint(folder) if checkout else f"v{source.release()}"
    return {name: _build(workspace, plan, folder, state, jobs) for name, plan in plans.items()}


def check_toolchain(platform: str, ndk: str = "", *, needed: bool) -> list[Check]:
    found = tools.check_tools()
    if platform.startswith("android-"):
        found.append(tools.check_ndk(tools.find_ndk(ndk)))
    return [replace(check, needed=needed) for check in found]


def adopt(workspace: Workspace, runner: str) -> Runners:
    """Take in a `llama_main`, or a folder that holds a plain one and a tracing one."""
    path = Path(runner).expanduser()
    files = sorted(path.rglob(f"{BINARY}*")) if path.is_dir() else [path]
    runners: Runners = {}
    for file in (file for file in files if file.is_file()):
        found = binary.inspect(file)
        variant = "tracing" if "tracing" in found.features else "plain"
        if variant in runners:
            raise CookbookError(f"{runner} holds several {variant} runners. Name the one to use.")
        inputs = {name: file_sha256(part) for name, part in _parts(file).items()}
        label = f"{found.platform}-{variant}"
        runners[variant] = workspace.make("runners", label, inputs, partial(_keep, file))
    if not runners:
        raise CookbookError(f"There is no {BINARY} in {shorten(path)}. Check the path.")
    return runners


def check_runner(runner: Artifact, target: Target) -> list[Check]:
    found = binary.Binary(**runner.facts["binary"])
    return binary.check_binary(found, target.platform, page_bytes=target.page_bytes)


def check_support(workspace: Workspace, runner: Runner, programs: list[Program]) -> list[Check]:
    """Does the runner have each program's back end, and a kernel for what was not delegated?"""
    if runner.artifact:
        backends, content = runner.backends, (runner.artifact.folder / BINARY).read_bytes()
    else:
        inputs = {"tools": tool_versions("executorch"), "platform": Host.platform}
        facts = workspace.make(
            "runtimes",
            "wheel",
            inputs,
            lambda _: workspace.in_worker("Asking", upstream.capabilities),
        ).facts
        backends, content = facts["backends"], "\0".join(facts["operators"]).encode()
    results = []
    for program in programs:
        has = program.backend in backends
        fix = "It needs a phone, or host_vulkan." if not runner.artifact else "Build one with it."
        found = f"the runner has {', '.join(backends)}"
        results.append(Check(f"{program.backend} back end", found, has, fix, needed=False))
        needed = program.contents["cpu_operators"]
        missing = [name for name in needed if name.encode() not in content]
        found = f"lacks {', '.join(missing)}" if missing else f"{len(needed)} needed, none missing"
        fix = "Build the runner with the LLM and quantized kernels."
        # A binary's kernels are inferred from the names in it, so there the run has the last word.
        certain = has and not runner.artifact
        results.append(
            Check(f"{program.backend} file's CPU kernels", found, not missing, fix, certain)
        )
    return results


def _recipe(plan: Plan) -> Json:
    """What decides the binary, with no path of this computer in it."""
    options = {name: value for name, value, _ in plan.explained()}
    return {"name": plan.name, "options": options, "hook": file_sha256(HOOK_FILE)}


def _kept_runners(workspace: Workspace, platform: str) -> Runners:
    """The newest usable runners for a platform, so that a student needs neither source nor NDK."""
    kept = {}
    for artifact in sorted(workspace.artifacts("runners"), key=lambda a: a.folder.stat().st_mtime):
        found = binary.Binary(**artifact.facts["binary"])
        findings = binary.check_binary(found, platform, page_bytes=0)  # 03 knows the phone's pages
        usable = all(check.ok or not check.needed for check in findings)
        if usable and artifact.record["inputs"].get("release") in (None, source.release()):
            kept["tracing" if "tracing" in found.features else "plain"] = artifact
    return kept


def _build(workspace: Workspace, plan: Plan, checkout: Path, state: str, jobs: int) -> Artifact:
    revision = list(tools.ndk_revision(plan.ndk)) if plan.ndk else None
    # Outside the artifact, so that an interrupted build goes on. CMake's cache holds these paths.
    places = digest([str(checkout), str(workspace.root), str(plan.ndk)])[:8]
    build_folder = workspace.root / "build" / f"{plan.name}-{places}"

    def build(folder: Path) -> Json:
        glslc = tools.which("glslc") or "glslc"
        commands = plan.commands(checkout, build_folder, glslc, jobs or default_jobs())
        env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs or default_jobs())}
        # flatcc writes into the source tree, so a checkout takes one build at a time.
        with machine_lock(f"checkout-{digest(str(checkout))[:8]}"), Host.busy():
            run_commands(plan.name, commands, workspace.new_log(f"build-{plan.name}"), env)
        facts = _keep(build_folder / "examples/models/llama" / BINARY, folder)
        found = binary.Binary(**facts["binary"])
        wanted = {"vulkan", "xnnpack", "logging", *(["tracing"] if plan.tracing else [])}
        lacks = ", ".join(sorted(wanted - set(found.features)))
        fix = f"Delete {shorten(build_folder)} and build again."
        whole = Check("the new runner", f"lacks {lacks}", not lacks, fix)
        checklist.require([*binary.check_binary(found, plan.platform), whole])
        return facts

    inputs = {
        "recipe": _recipe(plan),
        "release": source.release(),
        "source": state,
        "ndk": revision,
    }
    return workspace.make("runners", plan.name, inputs, build)


def _parts(llama_main: Path) -> dict[str, Path]:
    """The binary, and the libraries of its own build that it needs."""
    parts = {BINARY: llama_main}
    for name in binary.inspect(llama_main).libraries:
        for folder in (llama_main.parent, llama_main.parent / "runner"):
            if (folder / name).is_file():
                parts.setdefault(name, folder / name)
    return parts


def _keep(llama_main: Path, folder: Path) -> Json:
    for name, part in _parts(llama_main).items():
        shutil.copyfile(part, folder / name)
        (folder / name).chmod(0o755)
    found = binary.inspect(llama_main)
    return {"binary": asdict(found), "backends": found.backends}
