"""iostall plan"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from iostall.cli.outputs import Json, print_result
from iostall.errors import IostallError, NotMeasurableError

if TYPE_CHECKING:
    from iostall.formats.settings import Table

_SIZE_OPTIONS = ("--checkpoint-size", "--checkpoint-size-per-node", "--parameters")


def _option(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description)


def plan(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="A TOML description of the cluster and its jobs. Options override it."),
    ] = None,
    nodes: Annotated[int | None, _option("N", "The number of nodes in the job.")] = None,
    gpus_per_node: Annotated[int | None, _option("N", "The number of GPUs in each node. [default: 8]")] = None,
    checkpoint_size: Annotated[str | None, _option("SIZE", "The whole job's checkpoint size, such as 1.2TB.")] = None,
    checkpoint_size_per_node: Annotated[
        str | None, _option("SIZE", "The size that each node writes, instead of --checkpoint-size.")
    ] = None,
    parameters: Annotated[
        str | None, _option("COUNT", "Derive the checkpoint size from the model's parameters, such as 70B.")
    ] = None,
    optimizer: Annotated[
        str | None, _option("NAME", "With --parameters: adam, adamw, adam-8bit, momentum or none. [default: adam]")
    ] = None,
    like: Annotated[
        str | None,
        _option(
            "RECORDING",
            "Take the checkpoint size and interval from a recorded job. Without FILE, its nodes and reads too.",
        ),
    ] = None,
    interval: Annotated[str | None, _option("TIME", "The time between checkpoints, such as 15min.")] = None,
    storage_bandwidth: Annotated[
        str | None, _option("RATE", "The storage's promised bandwidth, such as 20GB/s.")
    ] = None,
    nics: Annotated[str | None, _option("LINKS", "One node's storage NICs, such as 2x100Gbit/s.")] = None,
    uplinks: Annotated[str | None, _option("LINKS", "The storage's uplinks, such as 2x100Gbit/s.")] = None,
    target: Annotated[str | None, _option("TIME", "How long a checkpoint should take.")] = None,
    observed_rate: Annotated[str | None, _option("RATE", "The measured write rate of all nodes together.")] = None,
    observed_time: Annotated[str | None, _option("TIME", "The measured duration of a checkpoint.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            "--output",
            metavar="DIR",
            help="Write a calculated policy.toml to this folder, and a matrix.toml to test it with.",
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Calculate whether the storage can keep up with a job, and which change would help most.

    Nothing is measured. The exit code is 0 if the capacity is enough, and 1 if it is not.
    """
    from iostall.formats.settings import read_file
    from iostall.plan.case import Case
    from iostall.plan.description import describe
    from iostall.plan.result import make_plan
    from iostall.plan.starters import MATRIX_FILE, POLICY_FILE, write_starters
    from iostall.render.plan import show_plan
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
    sizes = [name for name, _ in layers if name in _SIZE_OPTIONS]
    if like is not None:
        sizes.insert(0, "--like")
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
    print_result(result, show_plan, json)
    if output and case.schedule:
        say(f"wrote {output / POLICY_FILE}, which is unmeasured, and {output / MATRIX_FILE} to prove it")
    elif output:
        warn(f"nothing was written to {output}, since no policy can make up for the missing capacity")
    raise typer.Exit(0 if result.feasible else 1)


def _recorded(directory: str, with_cluster: bool) -> "Table":
    from iostall.bench.workload import derive_workload

    workload = derive_workload(Path(directory))
    table: Table = {"checkpoint": workload.table["checkpoint"]}
    if "size" not in table["checkpoint"]:
        raise NotMeasurableError(f"--like: {directory} shows no checkpoint of known size; give --checkpoint-size")
    if with_cluster:
        table["cluster"] = {"nodes": workload.nodes, "gpus_per_node": max(1, workload.ranks // workload.nodes)}
        if workload.reads_remotely:
            table["dataset"] = {"read_rate_per_gpu": workload.table["dataset"]["rate_per_rank"]}
    return table
