"""Real JupyterLab, in headless Chromium."""

import re
import shutil
import sys

import httpx
import nbformat
import pytest
import tiny
from playwright.sync_api import expect, sync_playwright
from support import need_program, wait_until

from nbhelpers import profile
from nbhelpers._core import process
from nbhelpers.cli import pipeline
from nbhelpers.notes import Notes
from nbhelpers.serve.client import Endpoint
from nbhelpers.serve.launch import free_port
from nbhelpers.workspace import Workspace

expect.set_options(timeout=180_000)


@pytest.fixture(scope="module")
def lab(complete, tmp_path_factory):
    chromium, folder, port = need_program("chromium"), tmp_path_factory.mktemp("lab"), free_port()
    shutil.copytree(complete, folder / "workspace")
    argv = [
        sys.executable,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
    ]
    options = [
        "--IdentityProvider.token=t",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
    ]
    options += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    settings = folder / ".jupyter/lab/user-settings/@jupyterlab/notebook-extension"
    settings.mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')

    def answers():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/api").is_success
        except httpx.TransportError:
            return False

    with (
        process.started([*argv, *options], cwd=folder, env={"HOME": str(folder)}),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=chromium)
        wait_until(answers)

        def run_notebook(step, through, then="", **parameters):
            """Open and run a notebook, cut after the cell that holds `through`.

            `then` is code to run at its end, when the test calls `run_last_cell`.
            """
            notebook = nbformat.read(pipeline.notebook_path(step), 4)
            for cell in notebook.cells:
                if "parameters" in cell.metadata.get("tags", []):
                    cell.source += "".join(
                        f"\n{name} = {value!r}" for name, value in parameters.items()
                    )
                if cell.cell_type == "code":
                    cell.outputs, cell.execution_count = [], None
            last = next(i for i, cell in enumerate(notebook.cells) if through in cell.source)
            notebook.cells = [*notebook.cells[: last + 1], nbformat.v4.new_code_cell(then)]
            nbformat.write(notebook, folder / f"{step}.ipynb")
            page = browser.new_page(viewport={"width": 1200, "height": 1000})
            page.goto(f"http://127.0.0.1:{port}/lab/workspaces/{step}/tree/{step}.ipynb?token=t")
            expect(page.get_by_text("| Idle")).to_be_visible()
            command(page, "notebook:run-all-cells")
            return page

        yield run_notebook, Notes(Workspace(folder / "workspace"))
        browser.close()


def command(page, name):
    page.evaluate("name => window.jupyterapp.commands.execute(name)", name)


def run_last_cell(page):
    """Returns its output."""
    cell = page.locator(".jp-CodeCell").last
    cell.locator(".cm-content").click()
    command(page, "notebook:run-cell")
    return cell.locator(".jp-OutputArea-output")


@pytest.fixture(autouse=True)
def teachers_notes(lab, complete):
    for step, note in Notes(Workspace(complete)).all().items():
        lab[1].put(step, note)


def test_choosing_a_model_shows_its_sizes_and_the_line_to_keep(lab):
    page = lab[0]("setup", "widgets.chooser", then="print(model)")
    estimate, box = page.locator(".widget-html-content"), page.locator(".widget-text input")
    expect(estimate).to_contain_text("MB")
    box.fill("meta-llama/Llama-3.2-1B-Instruct")
    box.press("Enter")
    expect(estimate).to_contain_text("1.83 GB")
    expect(estimate).to_contain_text("model = 'meta-llama/Llama-3.2-1B-Instruct'")
    expect(run_last_cell(page)).to_contain_text("SmolLM2-135M")


def test_the_phone_picker_finds_a_phone_and_shows_the_line_that_connects_to_it(lab, phone):
    own_server = f"import os; os.environ['ANDROID_ADB_SERVER_PORT'] = '{phone.server.port}'\n"
    page = lab[0]("build", "widgets.chooser", then=own_server + "connect(target).platform")
    expect(page.locator(".jp-CodeCell").last).to_contain_text("linux")
    page.get_by_role("button", name="Look for phones").click()
    page.locator(".widget-dropdown select").select_option(phone.serial)
    expect(page.locator(".widget-html-content").first).to_contain_text(f"target = '{phone.serial}'")
    phone.unplug()
    page.locator(".widget-dropdown select").select_option("phone")
    expect(page.locator(".widget-html-content").first).to_contain_text("cable")
    expect(run_last_cell(page)).to_contain_text("linux")


def test_the_profile_explorer_groups_and_filters(lab):
    page = lab[0]("profile", "ipywidgets.interact", etdump=str(profile.RECORDINGS["calibrated"]))
    table = page.locator(".widget-interact table")
    expect(table).to_contain_text("et_vk.linear")
    page.locator(".widget-dropdown select").first.select_option("where")
    expect(table).to_contain_text(profile.events.GPU)
    page.locator(".widget-text input").fill("REMAIN")
    expect(table.locator("tbody th")).to_have_text([profile.events.REMAINDER])


def test_the_chat_box_clears_remembers_starts_afresh_and_stops_the_server(lab):
    port = free_port()
    page = lab[0]("serve", "widgets.conversation", cpu_threads=1, port=port)
    box, transcript = (
        page.locator(".widget-textarea textarea"),
        page.locator(".widget-html-content"),
    )
    for question, answer in [(tiny.QUESTION, tiny.ANSWER), (tiny.FOLLOW_UP, tiny.FOLLOW_UP_ANSWER)]:
        box.fill(question)
        page.get_by_role("button", name="Send").dblclick()
        expect(transcript).to_contain_text(answer)
        expect(box).to_have_value("")
    assert transcript.inner_text().count("> ") == 2
    page.get_by_role("button", name="New chat").click()
    expect(transcript).to_have_text("")
    box.fill(tiny.SPLIT_QUESTION)
    page.get_by_role("button", name="Send").click()
    expect(transcript).to_contain_text(tiny.SPLIT_QUESTION)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    # The server's cache shows that the box sent this question alone.
    alone = [{"role": "user", "content": tiny.SPLIT_QUESTION}]
    usage = Endpoint(f"http://127.0.0.1:{port}/v1").stream(alone, 1).usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1
    page.get_by_role("button", name="Stop the server").click()
    expect(page.locator(".widget-label", has_text="Stopped at")).to_be_visible()
    assert free_port(port) == port


def test_08_starts_its_server_twice_on_one_port_and_ends_without_measuring(lab):
    cells = [cell.source for cell in nbformat.read(pipeline.notebook_path("serve"), 4).cells]
    start, finish = (
        next(c for c in cells if w in c) for w in ("serve_deployment(", "step.finish(")
    )
    then, port = f"{start}\n{finish}\nprint('all', 'done')", free_port()
    page = lab[0]("serve", "serves {api.model}", then=then, cpu_threads=1, port=port)
    expect(page.locator(".jp-CodeCell").last).to_contain_text("all done")
    assert lab[1].facts("serve")["requests"] == 0 and free_port(port) == port
    page.close()


def test_choosing_a_recipe_changes_the_estimate_and_not_the_notebook(lab):
    page = lab[0]("export", "widgets.chooser", then="print(recipe)")
    estimate = page.locator(".widget-html-content tbody")
    expect(estimate).to_contain_text("MB")
    before = estimate.inner_text()
    page.locator(".widget-dropdown select").first.select_option("tutorial")
    expect(estimate).not_to_have_text(before, use_inner_text=True)
    expect(estimate).to_contain_text("tutorial")
    expect(page.locator(".widget-html-content pre")).to_contain_text("recipe = 'tutorial'")
    expect(run_last_cell(page)).to_contain_text("calibrated")


def test_the_prompt_box_answers_once_and_leaves_the_notebooks_prompt_alone(lab):
    page = lab[0]("deploy", "widgets.conversation", then="print(prompt, chat.text)", cpu_threads=1)
    box, transcript = (
        page.locator(c) for c in (".widget-textarea textarea", ".widget-html-content")
    )
    box.fill(tiny.SPLIT_QUESTION)
    page.get_by_role("button", name="Send").dblclick()
    expect(transcript).to_contain_text("tokens/s")
    box.fill("word " * 300)
    page.get_by_role("button", name="Send").click()
    expect(transcript).to_contain_text("this program takes 255")
    assert transcript.inner_text().count(tiny.SPLIT_ANSWER) == 1
    expect(run_last_cell(page)).to_contain_text(f"{tiny.QUESTION} {tiny.ANSWER}")


def test_a_notebook_opened_too_early_names_all_those_to_run_first(lab, tmp_path):
    page = lab[0]("deploy", "step.deployments()", workspace=str(tmp_path / "empty"))
    expect(page.locator(".jp-OutputArea-output.jp-RenderedText")).to_contain_text(
        re.compile("01_setup.*02_export.*03_build")
    )


def test_07_with_no_results_says_what_to_do(lab, workspace):
    page = lab[0]("compare", "step.finish(", workspace=str(workspace.root), measure=False)
    expect(page.locator(".jp-OutputArea-output").last).to_contain_text("There are no samples yet")


def test_a_first_export_runs_inside_jupyterlab(lab):
    run_notebook, notes = lab
    sizes = {"context_length": 96, "backends": ["xnnpack"]}
    page = run_notebook("export", "step.finish(", then="print('all', 'done')", **sizes)
    wait_until(lambda: notes.programs()[0].context_length == 96, seconds=600)
    assert [program.backend for program in notes.programs()] == ["xnnpack"]
    page.close()
