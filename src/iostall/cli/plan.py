"""iostall plan"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from iostall.errors import IostallError, NotMeasurableError

if TYPE_CHECKING:
    from iostall.formats.settings import Table

_SIZE_OPTIONS = ("--checkpoint-size", "--checkpoint-size-per-node", "--parameters")


def _option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description)


def plan(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="The cluster and its jobs, in TOML. Options override it.")
    ] = None,
    nodes: Annotated[int | None, _option("N", "Of the job.")] = None,
    gpus_per_node: Annotated[int | None, _option("N", "[default: 8]")] = None,
    checkpoint_size: Annotated[str | None, _option("SIZE", "Of the whole job, such as 1.2TB.")] = None,
    checkpoint_size_per_node: Annotated[str | None, _option("SIZE", "Instead: what each node writes.")] = None,
    parameters: Annotated[str | None, _option("COUNT", "Instead: the model's parameters, such as 70B.")] = None,
    optimizer: Annotated[
        str | None, _option("NAME", "adam, adamw, adam-8bit, momentum or none. [default: adam]")
    ] = None,
    like: Annotated[
        str | None,
        _option("RECORDING", "Instead: those of a job that `run` traced. Without FILE, its nodes and reads too."),
    ] = None,
    interval: Annotated[str | None, _option("TIME", "From one checkpoint to the next, such as 15min.")] = None,
    storage_bandwidth: Annotated[str | None, _option("RATE", "What the storage promises, such as 20GB/s.")] = None,
    nics: Annotated[str | None, _option("LINKS", "One node's storage NICs, such as 2x100Gbit/s.")] = None,
    uplinks: Annotated[str | None, _option("LINKS", "The storage's uplinks, such as 2x100Gbit/s.")] = None,
    target: Annotated[str | None, _option("TIME", "What a checkpoint is meant to take.")] = None,
    observed_rate: Annotated[str | None, _option("RATE", "At which all nodes together were seen to write.")] = None,
    observed_time: Annotated[str | None, _option("TIME", "What a checkpoint was seen to take.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help="Write an unmeasured policy.toml there, and a matrix.toml to prove it.",
        ),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Work out on paper whether the storage can keep up, and what would help most.

    It measures nothing. The exit code is 0 if the capacity is enough, and 1 if it is not.
    """
    from iostall.formats.settings import read_file
    from iostall.plan.case import Case
    from iostall.plan.description import describe
    from iostall.plan.result import make_plan
    from iostall.plan.starters import MATRIX_FILE, POLICY_FILE, write_starters
    from iostall.render.as_json import as_json
    from iostall.render.plan import show_plan
    from iostall.render.terminal import make_console
    from iostall.system.children import say, warn

    options = {
        "--nodes": ("cluster", "nodes", nodes),
        "--gpus-per-node": ("cluster", "gpus_per_node", gpus_per_node),
        "--checkpoint-size": ("checkpoint", "size", checkpoint_size),
        "--checkpoint-size-per-node": ("checkpoint", "size_per_node", checkpoint_size_per_node),
        "--parameters": ("checkpoint", "parameters", parameters),
        "--optimizer": ("checkpoint", "optimizer", optimizer),
        "--interval": ("checkpoint", "interval", interval),
        "--target": ("checkpoint", "target", target),
        "--storage-bandwidth": ("storage", "bandwidth", storage_bandwidth),
        "--uplinks": ("storage", "uplinks", uplinks),
        "--nics": ("network", "nics", nics),
        "--observed-rate": ("observed", "write_rate", observed_rate),
        "--observed-time": ("observed", "checkpoint_time", observed_time),
    }
    layers: list[tuple[str, Table]] = [
        (name, {table: {key: value}}) for name, (table, key, value) in options.items() if value is not None
    ]
    sizes = ["--like"] * (like is not None) + [name for name, _ in layers if name in _SIZE_OPTIONS]
    if len(sizes) > 1:
        raise IostallError(f"{sizes[0]} and {sizes[1]} both give the checkpoint's size; keep one")
    if like is not None:
        layers.insert(0, (f"--like {like}", _recorded(like, with_cluster=file is None)))
    if file:
        layers.insert(0, (str(file), read_file(file)))
    case = Case(describe(layers))
    result = make_plan(case)
    if output and case.schedule:
        write_starters(case, case.schedule, output)
    if json:
        print(as_json(result), flush=True)
    else:
        show_plan(make_console(stderr=False), result)
    if output and case.schedule:
        say(f"wrote {output / POLICY_FILE}, which is unmeasured, and {output / MATRIX_FILE} to prove it")
    elif output:
        warn(f"nothing was written to {output}, since no policy can make up for the missing capacity")
    raise typer.Exit(0 if result.feasible else 1)


def _recorded(directory: str, with_cluster: bool) -> "Table":
    from iostall.bench.workload import derive_workload

    likeness = derive_workload(Path(directory))
    table: Table = {"checkpoint": likeness.table["checkpoint"]}
    if "size" not in table["checkpoint"]:
        raise NotMeasurableError(f"--like: {directory} shows no checkpoint of known size; give --checkpoint-size")
    if with_cluster:
        table["cluster"] = {"nodes": likeness.nodes, "gpus_per_node": max(1, likeness.ranks // likeness.nodes)}
        if likeness.reads_remotely:
            table["dataset"] = {"read_rate_per_gpu": likeness.table["dataset"]["rate_per_rank"]}
    return table
