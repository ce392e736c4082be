"""Every command, in the order of `--help`. Each imports what it needs when it runs, which keeps `--help` quick."""

from typing import Annotated

import typer
from typer import Option

from dawn_dist import __version__
from dawn_dist.cli import doctor, lowering, reading, running, tracing, triaging, upkeep
from dawn_dist.cli.options import Command

app = typer.Typer(
    help="Compile a zoo of models, and read every stage's IR.\n\nExample: dawn compile examples/demo.toml",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dawn {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    pass


app.command("compile")(running.compile_)
app.command()(running.resume)
app.command()(running.rerun)
app.command()(lowering.lower)
app.command()(reading.runs)
app.command()(reading.status)
app.command()(reading.show)
app.command()(reading.kernels)
app.command()(tracing.ops)
app.command()(tracing.trace)
app.command()(tracing.passes)
app.command()(tracing.diff)
app.command()(tracing.bisect)
app.command()(tracing.repro)
app.command()(reading.why)
app.command()(reading.bench)
app.command()(reading.export)
app.command()(reading.serve)
app.command()(triaging.triage)
app.command()(upkeep.gc)
app.command()(upkeep.fsck)
app.command()(doctor.doctor)

for registered in app.registered_commands:
    registered.cls = Command
