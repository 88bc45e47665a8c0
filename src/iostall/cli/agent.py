"""iostall agent"""

from typing import Annotated

import typer


def agent(on_demand: Annotated[bool, typer.Option("--on-demand", hidden=True)] = False) -> None:
    """Run this user's flush agent in the foreground, as a service.

    A Checkpointer starts one by itself, but a scheduler ends that one with the job. On SIGTERM it first flushes
    what is queued.
    """
    from iostall.checkpoint.agent.server import serve

    serve(on_demand)
