"""The Typer app that joins the subcommands, and the set-up that they all share."""

import logging
import os
import sys
from typing import Annotated

import typer

from headstart import machine
from headstart.cli.bench import bench
from headstart.cli.calibrate import calibrate
from headstart.cli.chat import chat
from headstart.cli.compile import compile_model
from headstart.cli.evaluate import evaluate
from headstart.cli.generate import generate
from headstart.cli.help import SectionedCommand
from headstart.cli.info import info
from headstart.cli.options import Command
from headstart.cli.serve import serve
from headstart.errors import HeadstartError

app = typer.Typer(
    help="An LLM inference engine and server built for the first token of a long prompt.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
_COMMANDS: dict[str, Command] = {
    "serve": serve,
    "generate": generate,
    "chat": chat,
    "compile": compile_model,
    "info": info,
    "bench": bench,
    "eval": evaluate,
    "calibrate": calibrate,
}
for name, command in _COMMANDS.items():
    summary = (command.__doc__ or "").partition("\n")[0]  # given, lest it be cut to one line
    app.command(name, cls=SectionedCommand, short_help=summary)(command)


@app.callback(invoke_without_command=True)
def _common_flags(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        from importlib import metadata

        print(f"headstart {metadata.version('headstart')}")
        raise typer.Exit


def run() -> None:
    # BLAS is hardly used here, and its idle threads would spin on the kernels' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("headstart").setLevel(logging.INFO)
    try:
        if launch := machine.torchrun():
            if launch.rank:
                from headstart.backends.tensor_parallel.worker import run_torchrun_worker

                run_torchrun_worker(launch)
            os.environ.setdefault("HEADSTART_TENSOR_PARALLEL", str(launch.tp_size))
        app(prog_name="headstart")
    except HeadstartError as error:
        sys.exit(f"Error: {error}")
