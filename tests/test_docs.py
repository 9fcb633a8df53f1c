import functools
import inspect
import re
import shlex
from pathlib import Path

import pytest
import typer

import dynrecon as dr
import phantoms
from dynrecon.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text("utf-8")]
SLOW_PAGE_NAMES = {"README.md", "measuring.md", "reconstruction.md"}


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.name in SLOW_PAGE_NAMES else ())
        for page in PAGES_WITH_EXAMPLES
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    """A page's Python blocks run in order in one namespace, and contain their own assertions."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in list_code_blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_command_examples_use_existing_options(page):
    commands = typer.main.get_command(app).commands
    for command_line in re.findall(r"^dynrecon (.*)", "".join(list_code_blocks(page, "sh")), re.MULTILINE):
        name, *arguments = shlex.split(command_line, comments=True)
        option_names = {option_name for parameter in commands[name].params for option_name in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("-")} <= option_names


def list_anchors(page):
    """Return the anchors that GitHub gives the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    for file_name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (file_name or page.name)
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_pages_named_in_source_exist():
    for path in ROOT.glob("dynrecon/**/*.py"):
        for page_path in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8")):
            assert (ROOT / page_path).exists(), f"{path} names {page_path}, which does not exist"


def test_api_page_lists_every_public_name_with_its_parameters():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    public_objects = {name: getattr(module, name) for module in (dr, phantoms) for name in module.__all__}
    assert public_objects.keys() <= set(re.findall(r"`(\w+)[`(]", text))
    for name, attribute_path, parameter_list in re.findall(r"`(\w+)((?:\.\w+)*)\((.*?)\)`", text):
        if name in public_objects:
            function = functools.reduce(getattr, attribute_path.split(".")[1:], public_objects[name])
            expected = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
            assert re.findall(r"\w+", parameter_list) == expected
