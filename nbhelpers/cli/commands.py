"""The `nbhelpers` command. Each subcommand imports what it needs, so that `--help` is instant."""

import argparse
import json
import signal
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbhelpers._core import CookbookError, as_if_absent, read_text, shorten, size_text
from nbhelpers.backends import BACKENDS
from nbhelpers.cli import copies, outputs
from nbhelpers.cli import pack as packs
from nbhelpers.notes import Notes
from nbhelpers.workspace import Workspace

MAX_LOG_BYTES = 50_000_000


def run(arguments: Namespace) -> None:
    """Run the notebooks 01 to 05, or those named with --only."""
    from nbhelpers import parameters
    from nbhelpers.cli import pipeline, report

    given: dict[str, Any] = {}
    for path in arguments.file:
        given |= parameters.read_yaml(path)
    given |= dict(arguments.parameter)
    flags = {name: getattr(arguments, name) for name in ("model", "target", "recipe", "workspace")}
    given |= {name: value for name, value in flags.items() if value is not None}
    folder = parameters.filled_text("workspace", given.pop("workspace", "workspace"))
    only = [step.strip() for steps in arguments.only for step in steps.split(",")]
    executed = pipeline.run(folder, given, only, arguments.lessons)
    workspace = Workspace(folder)
    notes = Notes(workspace, executed.name).all()
    of_this_run = {step: notes[step] for step in only or pipeline.MAIN_JOB if step in notes}
    if headline := report.headline(of_this_run):
        print(f"\n{headline}")
    print(f"Report: {shorten(workspace.root / 'report.html')}")
    print(f"Executed notebooks: {shorten(executed)}")


def doctor(arguments: Namespace) -> int:
    """Show what this computer and the phones have and lack, with the fix for each."""
    from nbhelpers.doctor import examine, examine_for_phones

    checks = examine(Path.cwd()) + examine_for_phones()
    for row in (check.row for check in checks):
        print("{state:9} {check:16} {found}".format_map(row))
        if row["fix"]:
            print(textwrap.indent(textwrap.fill(row["fix"], 72), " " * 27))
    return int(any(check.needed and not check.ok for check in checks))


def explain(arguments: Namespace) -> int:
    """Read a runner's or an app's log: metrics, the cause of a failure, and harmless lines."""
    from nbhelpers.run import runlog

    # A runner's stdout is not always valid UTF-8.
    texts = [read_text(path, limit_bytes=MAX_LOG_BYTES, errors="replace") for path in arguments.log]
    if any("\0" in text[:200] for text in texts):
        raise CookbookError("That log is not UTF-8 text (PowerShell's > writes UTF-16). Resave it.")
    reading = runlog.read("\n".join(texts))
    if arguments.json:
        findings = [finding._asdict() for finding in reading.findings]
        about = {"failed": bool(reading.failure), "metrics": reading.metrics, "findings": findings}
        print(json.dumps(about, indent=1))
        return bool(reading.failure)
    if any(reading.metrics.values()):
        for name, value in reading.metrics.items():
            print(f"{name:28} {'unknown' if value is None else round(value, 3)}")
    for finding in reading.findings:
        print(f"{finding.severity}: {finding.message} {finding.remedy}".rstrip())
        if finding.line:
            print(f"    | {finding.line}")
    if not reading.failure:
        print("The run finished. A log cannot show whether its text is right: 04_deploy does.")
    return bool(reading.failure)


def sweep(arguments: Namespace) -> int:
    """Benchmark every combination in a grid of parameters."""
    from nbhelpers.cli.sweep import sweep

    failed = sweep(arguments.grid, arguments.workspace, arguments.scheduler, arguments.again)
    print(f"{failed} cells failed. `nbhelpers results` shows the table.")
    return int(bool(failed))


def results(arguments: Namespace) -> None:
    """Show the leaderboard, after merging other people's results into this workspace's."""
    from nbhelpers.compare import results, statistics, tables

    path = Path(arguments.workspace).expanduser() / results.FILE_NAME
    destinations = [each for each in (arguments.csv, arguments.markdown) if each]
    for destination in destinations:
        results.require_no_samples(destination)
        if not outputs.is_stream(destination):
            remedy = "Move it away, or give the table another name."
            outputs.require_replaceable(Workspace(path.parent), destination, remedy)
    if len({each.resolve() for each in destinations}) < len(destinations):
        raise CookbookError("--csv and --markdown name the same file. Give each its own.")
    if arguments.merge:
        print(f"Merged {results.merge(arguments.merge, path)} new samples.", file=sys.stderr)
    samples = results.load(path)
    if arguments.csv:
        csv = results.to_csv(samples).encode("utf-8-sig")  # Excel needs the BOM
        outputs.write_in_place(Workspace(path.parent), arguments.csv, csv)
    table = results.to_markdown(tables.leaderboard(statistics.summarize(samples)))
    if arguments.markdown:
        outputs.write_in_place(Workspace(path.parent), arguments.markdown, table.encode())
    print(table, end="")


def serve(arguments: Namespace) -> None:
    """Serve the exported model over the OpenAI API."""
    from nbhelpers.serve import server

    with server.listen(arguments.host, arguments.port) as listener:
        notes = Notes(Workspace(arguments.workspace), arguments.run_id)
        where = arguments.target, arguments.backend
        deployment, *_ = notes.deployments(*where, cpu_threads=arguments.cpu_threads)
        server.serve(deployment, listener, arguments.queue)


def init(arguments: Namespace) -> None:
    """Copy the notebooks and the manual into a folder."""
    copies.copy_notebooks(arguments.folder)
    print(f"The notebooks are in {arguments.folder}. Run `jupyter lab` there, and open 01_setup.")
    print("`nbhelpers run` there runs them with your edits.")


def report(arguments: Namespace) -> None:
    """Write report.html and summary.json for notebooks that were run by hand."""
    from nbhelpers.cli.report import write

    notes = Notes(Workspace(arguments.workspace))
    if not (notes.all() or notes.unfinished() or notes.failure()):
        raise CookbookError(f"No notebook has run in {arguments.workspace}. Start with 01_setup.")
    with notes.workspace.lock("notes"):
        write(notes)
    print(shorten(notes.workspace.root / "report.html"))


def clean(arguments: Namespace) -> None:
    """Delete the cookbook's folder from a phone."""
    from nbhelpers.target.phone import Phone

    print(f"Freed {size_text(Phone(arguments.target).clean())}.")


def pack(arguments: Namespace) -> None:
    """Pack a workspace's models, exports and runners into one file."""
    packs.pack(Workspace(arguments.workspace), arguments.pack)


def unpack(arguments: Namespace) -> None:
    """Verify a pack and add it to a workspace."""
    packs.unpack(arguments.pack, Workspace(arguments.workspace))
    print(f"Verified, and unpacked into {arguments.workspace}.")


def build_parser() -> argparse.ArgumentParser:
    """The parser of all subcommands. Each one's help is its function's docstring."""
    parser = argparse.ArgumentParser(prog="nbhelpers", description="Llama on a phone's GPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Callable[[Namespace], Any], workspace: bool = True) -> Callable[..., Any]:
        sub = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        sub.set_defaults(action=action)
        if workspace:
            sub.add_argument("--workspace", default="workspace", metavar="DIR")
        return sub.add_argument

    add = command(run, workspace=False)
    add("--model", metavar="HUB_ID_OR_FOLDER")
    add("--target", metavar="host|SERIAL", help="`phone` is the only phone connected")
    add("--recipe", metavar="NAME", help="calibrated, lean or tutorial")
    add("--workspace", metavar="DIR", help="default: workspace")
    add("--only", action="append", default=[], metavar="STEP", help="such as export; repeatable")
    add("--lessons", action="store_true", help="also run the cells that only teach")
    add("-p", dest="parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"))
    add("-f", dest="file", action="append", default=[], metavar="FILE.yaml", help="parameters")
    command(doctor, workspace=False)
    add = command(explain, workspace=False)
    add("log", nargs="+", metavar="LOG", help="one run's output, in one file or two")
    add("--json", action="store_true")
    add = command(sweep)
    add("grid", metavar="GRID.yaml")
    add("--scheduler", default="", metavar="ADDRESS", help="of Dask; default: this computer")
    add("--again", action="store_true", help="measure finished cells once more")
    add = command(results)
    add("--merge", nargs="+", type=Path, default=[], metavar="FILE_OR_WORKSPACE")
    add("--csv", type=Path, metavar="FILE", help="write every raw sample")
    add("--markdown", type=Path, metavar="FILE", help="write the leaderboard")
    add = command(serve)
    add("--port", type=int, default=8000, metavar="N")
    add("--host", default="127.0.0.1", help="any other than loopback needs NBHELPERS_API_KEY")
    add("--target", default="", metavar="host|SERIAL", help="default: the last run's")
    add("--backend", default="", choices=list(BACKENDS))
    add("--cpu-threads", type=int, default=0, metavar="N")
    add("--queue", type=int, default=16, metavar="N", help="requests that may wait; default: 16")
    add("--run-id", default="", help="serve the export of one folder under runs/")
    command(init, workspace=False)("folder", type=Path, metavar="DIR")
    command(report)
    command(clean, workspace=False)("--target", default="phone", metavar="SERIAL")
    command(pack)("pack", type=Path, metavar="FILE.zip")
    command(unpack)("pack", type=Path, metavar="FILE.zip")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit code."""
    arguments = build_parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    try:
        # With this extra, importing jsonschema takes a second, for a format that no command checks.
        with as_if_absent("rfc3987_syntax"):
            return int(arguments.action(arguments) or 0)
    except (CookbookError, OSError) as error:
        print(f"nbhelpers: {error}", file=sys.stderr)
        return 2 if arguments.action is explain else 1  # explain's 1 is a verdict on the log
    except KeyboardInterrupt:
        print("nbhelpers: interrupted. Finished work is kept.", file=sys.stderr)
        return 130
