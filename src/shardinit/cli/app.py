"""The commands and their options. Each one's work is in a module of its own."""

from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Annotated

import torch
import typer

from shardinit.cli import convert, diff, export, plan, selftest, verify
from shardinit.cli.models import DTYPES, ModelChoice, parse_dtype
from shardinit.cli.output import run
from shardinit.recipe import MAX_SCRATCH_BYTES
from shardinit.saving import MAX_FILE_BYTES

app = typer.Typer(
    name="shardinit",
    help="Initialise sharded PyTorch models in place, with the same bits at any world size.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_MODEL_HELP = "A transformers config (file, folder or hub name), or package.module:function."
_Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)]
_Config = Annotated[Path | None, typer.Option("--config", help="A sharding config, in YAML.")]
_Dtype = Annotated[
    torch.dtype | None,
    typer.Option(
        "--dtype", parser=parse_dtype, metavar="|".join(DTYPES), help="Instead of the model's own."
    ),
]
_CHECKPOINT_HELP = "A file, a folder, a URL or a hub name."
_Prefix = Annotated[
    str, typer.Option(help="Take only the keys under this name, without it.", show_default=False)
]
_Seed = Annotated[int, typer.Option("--seed", help="The seed of the draws.")]
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardinit {metadata.version('shardinit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command("verify")
def _verify(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help=f"{_MODEL_HELP} By default, a small transformer."),
    ] = None,
    world_sizes: Annotated[str, typer.Option(help="The numbers of ranks to compare.")] = "1,2,3",
    config: _Config = None,
    seed: _Seed = 0,
    dtype: _Dtype = None,
    as_json: _Json = False,
) -> None:
    """Materialise MODEL on real CPU ranks, and check that every world size gives the same bits."""
    sizes = [size.strip() for size in world_sizes.split(",")]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        message = f"{world_sizes!r} is not a list of positive numbers, such as 1,2,3."
        raise typer.BadParameter(message, param_hint="--world-sizes")
    setup = verify.Setup(
        ModelChoice(verify.BUILT_IN if model is None else model, dtype), config, seed
    )
    run(lambda: verify.verify(setup, [int(size) for size in sizes]), verify.show, as_json)


@app.command("plan")
def _plan(
    model: _Model,
    world_size: Annotated[int, typer.Option(min=1, help="The number of ranks of the job.")],
    rank: Annotated[int, typer.Option(min=0, help="The rank whose shards are shown.")] = 0,
    config: _Config = None,
    dtype: _Dtype = None,
    as_json: _Json = False,
) -> None:
    """Show what each rank of a job would hold, and how it is filled. Allocates nothing."""
    if rank >= world_size:
        message = f"{world_size} ranks are numbered 0 to {world_size - 1}."
        raise typer.BadParameter(message, param_hint="--rank")
    run(lambda: plan.plan(ModelChoice(model, dtype), config, world_size, rank), plan.show, as_json)


@app.command("export")
def _export(
    model: _Model,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where the files go.")],
    seed: _Seed = 0,
    dtype: _Dtype = None,
    max_file_mb: Annotated[
        int, typer.Option(min=1, help="A file is larger only if it holds a single tensor.")
    ] = MAX_FILE_BYTES // 10**6,
    max_scratch_bytes: Annotated[
        int, typer.Option(min=0, help="The memory limit for steps that need whole tensors.")
    ] = MAX_SCRATCH_BYTES,
    force: Annotated[bool, typer.Option("--force", help="Replace the weights in FOLDER.")] = False,
    as_json: _Json = False,
) -> None:
    """Stream MODEL's initial weights to safetensors files, in bounded memory."""
    choice, limits = ModelChoice(model, dtype), (max_file_mb * 10**6, max_scratch_bytes)
    run(lambda: export.export(choice, folder, seed, *limits, force=force), export.show, as_json)


@app.command("convert")
def _convert(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help=_CHECKPOINT_HELP)],
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where the files go.")],
    model: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help=f"{_MODEL_HELP} By default, the checkpoint's config."),
    ] = None,
    prefix: _Prefix = "",
    dtype: _Dtype = None,
    max_file_mb: Annotated[
        int, typer.Option(min=1, help="A file is larger only if it holds a single tensor.")
    ] = MAX_FILE_BYTES // 10**6,
    force: Annotated[bool, typer.Option("--force", help="Replace the weights in FOLDER.")] = False,
    verify: Annotated[bool, typer.Option(help="Check the checkpoint's stored checksums.")] = True,
    as_json: _Json = False,
) -> None:
    """Stream CHECKPOINT to the folder that its library opens, in bounded memory."""
    work = partial(
        convert.convert,
        checkpoint,
        folder,
        model=model,
        prefix=prefix,
        dtype=dtype,
        max_file_bytes=max_file_mb * 10**6,
        force=force,
        verify=verify,
    )
    run(work, convert.show, as_json)


@app.command("diff")
def _diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_CHECKPOINT_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="Another one, in any format.")],
    prefix_a: _Prefix = "",
    prefix_b: _Prefix = "",
    as_json: _Json = False,
) -> None:
    """Show how two checkpoints differ, tensor by tensor, in bounded memory."""
    run(lambda: diff.diff(a, b, prefix_a, prefix_b), diff.show, as_json)


@app.command("selftest")
def _selftest(as_json: _Json = False) -> None:
    """Check each available backend against the pinned vectors."""
    run(selftest.selftest, selftest.show, as_json)


def main() -> None:
    """Run the command that `sys.argv` gives, and exit."""
    app(prog_name="shardinit")
