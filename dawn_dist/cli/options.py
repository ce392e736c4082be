"""The arguments and options that several commands share."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from dawn_dist.cli import completion
from dawn_dist.errors import UsageError

if TYPE_CHECKING:
    from dawn_dist.inspect.jobs import StoredJob

STORE = ".dawn"
_RUN = "An id, a name, or NAME~1 for the one before."

StoreUrl = Annotated[str, Option("--store", envvar="DAWN_STORE", metavar="URL", help="A folder or an fsspec URL.")]
Address = Annotated[
    str | None, Option(envvar="RAY_ADDRESS", metavar="HOST:PORT", help="A Ray cluster. Default: this machine alone.")
]
Wait = Annotated[
    str | None, Option(metavar="TIME", help="How long an autoscaling cluster may take to add a node that is needed.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A model's name in a run.", autocompletion=completion.models)]
Target = Annotated[
    str | None,
    Option(metavar="T", help="Needed if the run has the model for several targets.", autocompletion=completion.targets),
]
InRun = Annotated[
    str | None, Option("--run", metavar="RUN", help=f"{_RUN} Default: the latest unedited one that has the model.")
]
WhichRun = Annotated[str | None, Argument(metavar="[RUN]", help=f"{_RUN} Default: your latest.")]
RunOption = Annotated[str | None, Option("--run", metavar="RUN", help="The same as the argument.")]
Name = Annotated[str | None, Option("--name", metavar="NAME", help="A name for the run.")]
To = Annotated[str, Option(metavar="STAGE", help="The last stage to run.", autocompletion=completion.stages)]
TimeLimit = Annotated[
    list[str] | None, Option(metavar="[STAGE=]TIME", help="For each stage, or one, as in codegen=90s. Repeatable.")
]
MemoryLimit = Annotated[
    list[str] | None, Option(metavar="[STAGE=]SIZE", help="For each stage, or one, as in import=16GiB. Repeatable.")
]
Kernel = Annotated[str | None, Option(metavar="K", help="A kernel's id, or the start of it.")]
Part = Annotated[str | None, Option(metavar="P", help="A part other than the stage's main text.")]
After = Annotated[
    str | None, Option("--step", metavar="PASS", help="In a run of lower, after this pass: its name or its number.")
]
Trust = Annotated[bool, Option("--trust", help="Replay customised stages too, which runs code that the store holds.")]
Expect = Annotated[Path | None, Option(metavar="FILE", help="Known failures. Only a change from them is one.")]


class Command(TyperCommand):
    """Refuses a second value for an option that takes one. Left alone, the parser keeps the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            takes_one = isinstance(option, TyperOption) and not (option.multiple or option.is_flag)
            if takes_one and times > 1 and not ctx.resilient_parsing:
                raise UsageError(f"{option.opts[0]} is given {times} times, and `dawn {self.name}` takes only one")
        return super().parse_args(ctx, args)


def distinct_keys(settings: list[str] | None) -> list[str]:
    """Each key of `--set` takes one value, but for `plugin`."""
    for key, times in Counter(setting.partition("=")[0] for setting in settings or ()).items():
        if times > 1 and key != "plugin":
            raise UsageError(f"--set {key} is given {times} times; give one value, or join passes with commas")
    return settings or []


def one_run(argument: str | None, option: str | None) -> str | None:
    if argument and option:
        raise UsageError(f"the run is given twice, as {argument!r} and as --run {option!r}; leave one out")
    return argument or option


def find_job(store: str, model: str, target: str | None, run: str | None, step: str | None = None) -> "StoredJob":
    from dawn_dist.artifacts.store import Store
    from dawn_dist.inspect import jobs

    found = jobs.find(Store.open(store), model, target, run)
    return found if step is None else found.after(step)


def find_compiled(store: str, model: str, target: str | None, run: str | None) -> "StoredJob":
    from dawn_dist.artifacts.store import Store
    from dawn_dist.inspect import jobs

    return jobs.find_compiled(Store.open(store), model, target, run)
