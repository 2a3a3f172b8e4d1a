"""Run the examples in the README and docs/ verbatim.

Examples that need a cluster, a container or LIBSVM's tools are covered by the tests of those features.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import margrave
from margrave.cli import main
from onnx_sessions import import_onnxruntime

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "benchmarks" / "README.md"]
GUIDE = ROOT / "docs" / "guide.md"
PENGUINS_CSV = Path("solver/margrave/cli/demo/penguins.csv")
SKIPPED_EXAMPLE_PATTERN = re.compile("scheduler|tritonclient|svm-train|helm|margrave (serve|compile|demo)")


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def parse_cli_commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("margrave ")]


def collect_examples(language):
    page_blocks = [
        (page, block)
        for page in PAGES
        for block in extract_code_blocks(page, language)
        if page != GUIDE and not SKIPPED_EXAMPLE_PATTERN.search(block)
    ]
    return [
        pytest.param(block, id=page.stem)
        for page, block in page_blocks
        if language == "python" or parse_cli_commands(block)
    ]


@pytest.fixture
def churn_model(tmp_path, monkeypatch):
    """A trained model, in a working directory that contains the files used by the examples."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.uniform(18, 80, 120), "region": rng.choice(["EU", "NA"], 120)})
    churned_mask = table["age"] + rng.normal(0, 5, 120) > 50
    table.assign(Survived=churned_mask.astype(int)).to_csv("titanic.csv", index=False)
    table["churned"] = churned_mask.astype(int)
    table[:80].to_csv("churn.csv", index=False)
    table[80:].to_csv("test.csv", index=False)
    shutil.copy(ROOT / PENGUINS_CSV, ".")
    model = margrave.train("churn.csv", "churned")
    model.save("churn.margrave")
    return model


@pytest.mark.parametrize("block", collect_examples("sh"))
def test_shell_example_succeeds(block, churn_model):
    assert {main(arguments) for arguments in parse_cli_commands(block)} == {0}


@pytest.mark.parametrize("block", collect_examples("python"))
def test_python_example_runs(block, churn_model):
    if "onnxruntime" in block:
        import_onnxruntime()
    namespace = {"margrave": margrave, "model": churn_model}
    exec(block, namespace)
    assert namespace.keys() > {"margrave", "model", "__builtins__"} or namespace["model"] is not churn_model


@pytest.fixture
def checkout_directory(tmp_path, monkeypatch):
    """A working directory in which repository-relative paths resolve, with no proxy for 127.0.0.1."""
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("solver").symlink_to(ROOT / "solver")


@contextmanager
def start_server(arguments):
    """Start a server and yield a function that substitutes its address into an example."""
    command = [sys.executable, "-m", "margrave", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            address = next(
                match[0] for line in server.stdout if (match := re.search(r"127\.0\.0\.1:\d+", line))
            )
            yield lambda example: example.replace("localhost:8000", address)
        finally:
            server.terminate()


def run_shell(script):
    return subprocess.run(
        ["sh", "-ec", script], capture_output=True, check=True, text=True, timeout=60
    ).stdout


def test_readme_train_serve_and_request_example(checkout_directory):
    block = next(block for block in extract_code_blocks(ROOT / "README.md", "sh") if "\ncurl " in block)
    train, serve = parse_cli_commands(block)
    assert main(train) == 0
    with start_server(serve) as substitute_address:
        response = run_shell(substitute_address(block[block.index("curl") :]))
    assert json.loads(response)["predictions"] == ["Gentoo"]


def test_guide_runs_end_to_end(checkout_directory, capsys):
    split, *steps, serve, explain, metrics = extract_code_blocks(GUIDE, "sh")
    run_shell(split)
    assert [main(arguments) for step in steps for arguments in parse_cli_commands(step)] == [0] * 5
    assert "species,prediction,runner_up" in capsys.readouterr().out
    with start_server(*parse_cli_commands(serve)) as substitute_address:
        (explanation,) = json.loads(run_shell(substitute_address(explain)))["explanations"]
        exec(substitute_address(*extract_code_blocks(GUIDE, "python")), {})
        gauges = re.findall(
            r'^margrave_feature_drift{.*feature="(\w+)".*} (.+)',
            run_shell(substitute_address(metrics)),
            re.MULTILINE,
        )
    assert (explanation["prediction"], len(explanation["contributions"])) == ("Gentoo", 2)
    drift = {feature: float(value) for feature, value in gauges}
    assert drift.pop("body_mass_g") > 0.3
    assert list(drift.values()) == [0] * 5


def read_prose(page):
    """Return the page without its fenced code blocks, whose comments resemble headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchor that GitHub generates for each heading."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_reports_missing_files_and_anchors(tmp_path):
    valid_links = ["other.md", "other.md#s3-gcs-and---force", "#title"]
    broken_links = ["absent.md", "other.md#title", "other.md#comment", "#absent"]
    (tmp_path / "other.md").write_text("## S3, GCS and `--force`\n```sh\n# comment\n```\n")
    page = tmp_path / "page.md"
    page.write_text("# Title\n" + " ".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links
