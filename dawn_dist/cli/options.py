"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dawn_dist.cli import completion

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
Trust = Annotated[bool, Option("--trust", help="Replay customised stages too, which runs code that the store holds.")]
Expect = Annotated[Path | None, Option(metavar="FILE", help="Known failures. Only a change from them is one.")]


def find_job(store: str, model: str, target: str | None, run: str | None) -> "StoredJob":
    from dawn_dist.artifacts.store import Store
    from dawn_dist.inspect import jobs

    return jobs.find(Store.open(store), model, target, run)
