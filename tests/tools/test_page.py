import html
import json
import os
import random
import re
import shutil
import subprocess

import pytest

from pydelegate.tools.folding import fold
from pydelegate.tools.lanes import assign_lanes
from pydelegate.tools.partition import partition
from synthetic.nets import Net
from tests.support.shared import SHARED, needs_shared
from tests.support.tools import FLAGS, OPTIONS, command, cut_model, on_cpu_only, saved

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="the system package chromium is not installed")
BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# Measures the page as the browser has laid it out.
PROBE = """<script>
const all = selector => [...document.querySelectorAll(selector)];
const box = element => element.getBoundingClientRect();
const layers = all(".layer");
const dots = layers.map(layer => {
  const dot = getComputedStyle(layer, "::before"), radius = parseFloat(dot.width) / 2;
  return [box(layer).left + parseFloat(dot.left) + radius, box(layer).top + parseFloat(dot.top) + radius];
});
const isDot = (x, y) => dots.some(dot => Math.hypot(dot[0] - x, dot[1] - y) < 2);
const looseEdges = () => all(".edge").filter(edge => {
  const {left, right, top, bottom} = box(edge), leftward = edge.classList.contains("leftward");
  return !isDot(leftward ? right : left, top) || !isDot(leftward ? left : right, bottom);
}).length;
const facts = {
  scripts: document.scripts.length - 1,
  foreign: all("img, [src], [onerror], [href]:not([href^='#'])").length,
  title: document.title,
  tensors: all(".tensor").map(cell => cell.textContent),
  nodes: all(".node").length,
  rows: layers.length,
  edges: all(".edge").length,
  looseEdges: looseEdges(),
  colours: all(".row .chip").map(chip => getComputedStyle(chip).backgroundColor),
  bars: all(".chart .filled").map(bar => [bar.parentNode.classList[0], box(bar).height]),
  overlaps: layers.filter((layer, index) => dots[index][0] + 5 > box(layer.querySelector(".row")).left).length,
  clipped: all(".layer .row > *").filter(cell => cell.scrollWidth > cell.clientWidth).map(cell => cell.textContent),
  smallestFont: Math.min(...all(".row *").map(cell => parseFloat(getComputedStyle(cell).fontSize))),
  sideways: document.documentElement.scrollWidth > innerWidth,
  deadLinks: all("a").filter(link => !document.getElementById(link.getAttribute("href").slice(1))).length,
};
document.body.replaceChildren(JSON.stringify(facts));
</script>"""


def in_browser(capsys, model, folder, *flags, width=1280):
    page = folder / "page.html"
    assert command(capsys, "partition", model, "--html", page, *flags).status == 0
    # The page forbids all scripts, the probe too. Without that guard, one from the model would also run.
    content, policies = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page.read_text("utf-8"))
    assert policies == 1
    page.write_text(content + PROBE, "utf-8")
    arguments = [CHROMIUM, *BROWSER_FLAGS.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    arguments += [f"--user-data-dir={folder / 'profile'}", f"--window-size={width},900"]
    arguments += ["--dump-dom", page.as_uri()]
    dom = subprocess.run(arguments, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))


@needs_chromium
def test_names_stay_text_and_partitions_have_their_own_colours(capsys, tmp_path):
    name = '<script>document.title = "owned"</script>"><img src=x onerror=alert(1)> &amp; \N{SNOWMAN}'
    model = cut_model(tmp_path, name).rename(tmp_path / "<b>.tflite")
    facts = in_browser(capsys, model, tmp_path, *FLAGS)
    assert name in facts["tensors"]
    assert (facts["scripts"], facts["foreign"], facts["title"]) == (0, 0, "<b>.tflite: what runs where")
    assert (facts["nodes"], facts["edges"], len(set(facts["colours"])), facts["deadLinks"]) == (3, 3, 3, 0)


@needs_chromium
@needs_shared
@pytest.mark.parametrize("width", [1280, 500])
def test_a_large_graph_is_readable(capsys, tmp_path, width):
    model, flags = SHARED / "corpus/recent/yolo11n_640_int8.tflite", ("--no-alternatives", "-o", "device:sim")
    facts = in_browser(capsys, model, tmp_path, *flags, width=width)
    assert facts["nodes"] == 497 > 2.5 * facts["rows"]
    assert (facts["looseEdges"], facts["overlaps"], facts["clipped"], facts["deadLinks"]) == (0, 0, [], 0)
    assert facts["smallestFont"] >= 12
    assert not facts["sideways"]


@needs_chromium
def test_the_chart_shows_time_that_is_lost_on_the_cpu(capsys, tmp_path):
    net = Net(0, "int8")
    model = saved(tmp_path, net, net.conv(net.conv(net.input((1, 64, 64, 64)), 64), 8, (1, 1)))
    (first, tall), (second, short) = in_browser(capsys, model, tmp_path, *FLAGS, "-o", "keep_on_cpu:0")["bars"]
    assert (first, second) == ("cpu", "p0") and tall > 90 > 30 > short > 0


def rows_of(folder, net, *results, **options):
    report = partition(saved(folder, net, *results), OPTIONS | options)
    rows = fold(report.nodes, report.estimated_total_ms)
    assert sorted(node.index for row in rows for node in row.nodes) == list(range(report.ops_total))
    assert all(rows.index(source) < number for number, row in enumerate(rows) for source in row.sources)
    return [[node.op for node in row.nodes] for row in rows]


def test_fused_and_free_nodes_are_folded_but_never_across_sides(tmp_path):
    net = Net(0, "int8")
    x = net.conv(net.pad(net.input((1, 8, 8, 16)), [[0, 0], [1, 1], [1, 1], [0, 0]]), 16, same=False)
    rows = rows_of(tmp_path, net, on_cpu_only(net, net.reshape(x, (1, 64, 16))))
    assert rows == [[], ["CONV_2D", "PAD", "RESHAPE"], ["REVERSE_V2"]]


def test_a_layer_for_each_channel_takes_a_few_rows(tmp_path):
    net = Net(0, "float32")
    layers = [net.conv(part, 1) for part in net.split(net.input((1, 8, 8, 32)), [1] * 32)]
    assert [len(row) for row in rows_of(tmp_path, net, net.concat(layers))] == [0, 1, 1, 1, 1, 29, 1]


@pytest.mark.parametrize("seed", range(10))
def test_no_edge_runs_through_another_node(seed):
    rng = random.Random(seed)
    sources = [rng.sample(range(max(0, row - 9), row), min(row, rng.randrange(3))) for row in range(60)]
    lanes = assign_lanes(sources)
    for row, reads in enumerate(sources):
        assert not any(lanes[source] in lanes[source + 1 : row] for source in reads)


def test_a_chain_is_straight_and_a_residual_branch_steps_aside():
    assert assign_lanes([[], [0], [1], [2], [1, 3], [4]]) == [0, 0, 1, 1, 0, 0]
