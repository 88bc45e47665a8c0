"""iostall agent"""

from typing import Annotated

import typer


def agent(on_demand: Annotated[bool, typer.Option("--on-demand", hidden=True)] = False) -> None:
    """Run this user's checkpoint flush agent in the foreground, as a service.

    A job starts an agent by itself when it saves, but a scheduler kills that agent with the job. An agent that runs as
    a service outlives the job. On SIGTERM it flushes the queued checkpoints before it exits.
    """
    from iostall.checkpoint.agent.server import serve

    serve(on_demand)
