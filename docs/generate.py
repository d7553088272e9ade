"""Write config.md and commands.md from the code: `python docs/generate.py`. A test fails when they are out of date."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import get_args

from cyclopts import App, Parameter
from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from flows.cli import COMMANDS
from trainflow.config import Experiment
from trainflow.config.resources import Resources

HERE = Path(__file__).parent
MARK = "<!-- Everything below is written by docs/generate.py. -->\n"


def cell(text):
    return " ".join(str(text).split()).replace("|", "\\|")


def sections(annotation) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections(argument)


def default_of(model, name, field):
    if field.is_required():
        return "" if model is Experiment and name not in {"name", "trainer"} else "required"
    value = model.model_construct().model_dump(mode="json", include={name}, warnings=False).get(name, field.default)
    if value in (None, [], {}, (), PydanticUndefined) or any(sections(field.annotation)):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def config_tables(model=Experiment, path=""):
    form = {"CustomLayout": ", by a pattern", "RollingLayout": ", for a rolling file"}.get(model.__name__, "")
    yield f"## {f'`{path}`' if path else 'Top level'}{form}\n\n| key | default | meaning |\n|---|---|---|"
    for name, field in model.model_fields.items():
        yield f"| `{name}` | {default_of(model, name, field)} | {cell(field.description)} |"
    yield ""
    for name, field in model.model_fields.items():
        for inner in sections(field.annotation):
            if inner is not Resources or not path:
                is_list = getattr(field.annotation, "__origin__", None) is tuple
                yield from config_tables(inner, f"{path}.{name}".lstrip(".") + "[]" * is_list)


def command_tables():
    for name in COMMANDS:
        module = import_module(f"flows.cli.{name}")
        app = getattr(module, "_flags", None) or App(
            default_command=getattr(module, name), default_parameter=Parameter(negative=())
        )
        yield f"## `trainflow {name}`\n\n{cell(app.default_command.__doc__.partition('Parameters')[0])}\n"
        yield "| argument | meaning |\n|---|---|"
        for argument in app.assemble_argument_collection(parse_docstring=True):
            if argument.show:
                yield f"| {', '.join(f'`{one}`' for one in argument.names)} | {cell(argument.parameter.help or '')} |"
        yield ""


def pages():
    for name, lines in ("config.md", config_tables()), ("commands.md", command_tables()):
        yield HERE / name, (HERE / name).read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(lines)


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
