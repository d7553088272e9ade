import pkgutil
import re
from collections import Counter
from pathlib import Path

import pytest

from docs.generate import pages
from trainflow.config import load_experiments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_reference_pages_are_what_the_code_says():
    for path, text in pages():
        assert path.read_text() == text, "run: python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_experiment_examples_load(page, tmp_path):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for example in re.findall(r"```yaml\n(?!deployments:)(.*?)```", text, re.DOTALL):
        if shared := re.match(r"# (\w+\.yaml)\n", example):  # A later example extends it.
            (tmp_path / shared[1]).write_text(example)
        rest = {"name": "a", "trainer": "{command: [x]}", "evaluations": "[{name: perplexity, command: [x]}]"}
        missing = [
            f"{key}: {value}\n" for key, value in rest.items() if not re.search(f"^{key}:", example, re.MULTILINE)
        ]
        (tmp_path / "e.yaml").write_text(example + "".join(missing))
        assert load_experiments([tmp_path / "e.yaml"])


def test_every_name_of_the_python_api_exists_and_says_what_it_is_for():
    names = set(re.findall(r"`((?:flows|tasks|trainflow)\.[\w.]+)`", (ROOT / "docs" / "python.md").read_text()))
    assert len(names) > 40
    for name in names:
        assert pkgutil.resolve_name(name).__doc__, name


def test_no_two_public_classes_share_a_name():
    sources = [path for package in ("flows", "tasks", "trainflow") for path in (ROOT / package).rglob("*.py")]
    names = Counter(name for path in sources for name in re.findall(r"^class ([A-Z]\w*)", path.read_text(), re.M))
    assert [name for name, count in names.items() if count > 1] == []
