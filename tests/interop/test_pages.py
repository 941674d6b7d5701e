"""The pages of `compare --html`, in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

VALIDATED = "--validation.enable --validation.dataset_path=tokens.bin --validation.allow_overlap"
HOSTILE = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def open_page():
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))

        def load(file):
            page.goto(file.as_uri())
            assert requests == [file.as_uri()] and page.title() == "meshtrain compare"
            return page

        yield load


def chart(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def test_an_ablation_is_ranked_and_its_controls_work(workspace, sizes, open_page):
    finals, fields = {}, set()
    for name, change in dict(low="--optimizer.lr=1e-6", usual="", twice="--training.global_batch_size=8").items():
        rows = workspace.train(
            f"{sizes} {VALIDATED} --training.steps=40 {change}", f"--job.description={HOSTILE}", name=name
        )
        finals[name] = rows[-1]["val_loss"]
        fields.update(*rows)
    workspace.finish(1, ["compare", *finals, "--html", "page.html"])
    page = open_page(workspace.folder / "page.html")
    ranked = sorted(finals, key=finals.get)
    assert f"{ranked[0]} has the lowest validation loss" in page.locator("h1").inner_text()
    assert page.locator("table").first.locator("td:nth-child(3)").all_inner_texts() == ranked
    assert page.get_by_text(HOSTILE).count() == 3
    not_charted = ("step", "tokens_seen", "timestamp", "steps_timed", "startup_seconds", "startup_tokens")
    assert page.locator("section").count() == len(fields - {*not_charted, "slowest_host"})

    def widths():
        return [
            path.evaluate("path => path.getBBox().width")
            for path in chart(page, "Loss").locator("path.raw:visible").all()
        ]

    assert len(widths()) == 3 and len(set(widths())) == 1
    page.get_by_label("tokens", exact=True).check()
    assert widths()[2] == pytest.approx(2 * widths()[1], rel=0.03)
    page.get_by_label("time", exact=True).check()
    assert "seconds of training" in chart(page, "Loss").locator("svg:visible").text_content()

    def length(kind):
        return (
            chart(page, "Gradient norm").locator(f"path.{kind}:visible").first.evaluate("path => path.getTotalLength()")
        )

    page.get_by_label("strong", exact=True).check()
    assert length("strong") < length("raw") and page.locator("path.light:visible").count() == 0
    page.get_by_label("none", exact=True).check()
    assert page.locator("path.strong:visible").count() == 0

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_one_run_shows_its_spikes_stages_layers_and_experts(workspace, sizes, open_page):
    experts = "--model.name=mixtral --model.num_experts=4 --model.top_k=2 --model.moe_inter_dim=8"
    stages = "--training.stages=[{from_step=11,global_batch_size=8}]"
    rows = workspace.train(f"{sizes} {experts} {stages} {VALIDATED} --training.steps=30 --metrics.layer_stats_freq=5")
    rows[20] |= {"spike": 1, HOSTILE: 3}
    (workspace.folder / "run/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    workspace.run("compare", "run", "--html", "page.html")
    page = open_page(workspace.folder / "page.html")
    assert "run has 30 steps" in page.locator("h1").inner_text()
    events = page.locator("table").nth(1).inner_text()
    assert "11\ta stage begins, with global batch 8" in events and "21\ta spike" in events
    marks = chart(page, "Loss").locator("svg:visible")
    assert float(marks.locator("line.stage").get_attribute("x1")) < float(
        marks.locator("line.spike").last.get_attribute("x1")
    )
    layers = chart(page, "Gradient norm of each layer")
    assert layers.locator("path:visible title").all_text_contents() == ["embedding", "layers.0", "layers.1", "head"]
    assert chart(page, "The busiest expert's tokens over the mean").locator("path.raw:visible").count() == 1
    page.get_by_text("Other series").click()
    assert chart(page, HOSTILE).is_visible()


def test_layouts_have_stacked_bars_of_time_and_memory_and_a_failure_has_a_row(workspace, sizes, open_page):
    # The last layout's learning rate is so large that its run diverges and stops.
    layouts = ["fsdp=1", "pp=2", "tp=2,optimizer.lr=1e30"]
    arguments = ["compare", "config.toml", *sizes.split(), "--training.dataset_path=tokens.bin", "--training.steps=30"]
    arguments += ["--optimizer.lr=1e-3", *(f"--layout={layout}" for layout in layouts), "--json", "--html=page.html"]
    one_rank, pipeline, failed = json.loads(workspace.finish(3, arguments).stdout)["runs"]
    page = open_page(workspace.folder / "page.html")
    assert "The fastest that agrees is" in page.locator("h1").inner_text()
    assert page.get_by_role("row").filter(has_text=failed["failure"]).count() == 1

    for title, field in {"Where a step's time goes": "seconds", "Peak memory by kind": "memory_gib_by_kind"}.items():
        amounts = [owner[field] for owner in (one_rank, pipeline, *pipeline["stages"])]
        longest = max(sum(bar.values()) for bar in amounts)
        stacks = page.locator("figure").filter(has_text=title).locator(".stack").all()
        assert len(stacks) == len(amounts) == 4
        for stack, bar in zip(stacks, amounts, strict=True):
            pixels_per_unit = stack.bounding_box()["width"] / longest
            drawn = {
                segment.get_attribute("title").split(":")[0]: segment.evaluate("s => s.getBoundingClientRect().width")
                for segment in stack.locator("div").all()
            }
            expected = {kind: amount * pixels_per_unit for kind, amount in bar.items() if amount > 0}
            assert drawn == pytest.approx(expected, abs=1)
    assert pipeline["seconds"]["bubble"] > 0 and not one_rank["seconds"].get("bubble")

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
