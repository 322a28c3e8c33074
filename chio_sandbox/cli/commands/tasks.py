"""`chioctl fleet run`."""

import signal

import click

from chio_sandbox.cli.common import FAILED


@click.command()
@click.argument("file", metavar="TASKS", type=click.Path(allow_dash=True))
@click.option("--grant", required=True, metavar="GRANT", help="A fleet grant's id or file.")
@click.option("--config", type=click.Path(), help="Settings for every task, such as its models' routes.")
@click.option(
    "-o", "--out", type=click.Path(), help="A new directory for the results. Default: in the state directory."
)
@click.option("--address", metavar="HOST:PORT", help="Ray's, or 'auto'. Default: $RAY_ADDRESS, or a private Ray.")
@click.option("--cpus", type=float, default=1, show_default=True, help="Each task's share of a node, such as 0.25.")
@click.option("--attempts", type=int, default=3, show_default=True, help="The most times to start a task that is lost.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
def run(
    file: str,
    grant: str,
    config: str | None,
    out: str | None,
    address: str | None,
    cpus: float,
    attempts: int,
    quiet: bool,
) -> int:
    """Run a file of tasks on a Ray cluster, each in a new fork, under one fleet grant.

    Prints the directory of the results, and exits 1 unless every task is ok. TASKS has a JSON object for each task,
    with project and command, and optionally labels, ref, runner, cwd, env and timeout.

    \b
    Example:
      echo '{"project": "app", "command": "make test"}' > tasks.jsonl
      chioctl fleet run tasks.jsonl --grant last -o ../results
    """
    from chio_sandbox.admin import manage_grants
    from chio_sandbox.api.grant import Grant
    from chio_sandbox.tasks import task_file
    from chio_sandbox.tasks.mapping import run_tasks

    tasks, state = task_file.read(file), manage_grants.own_state()
    authority = Grant(state, manage_grants.token_of(state, grant)["id"])
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # a reader that has gone must not cost the results
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    results = run_tasks(
        tasks,
        grant=authority,
        config=config,
        out=out,
        address=address,
        cpus=cpus,
        attempts=attempts,
        progress=not quiet,
    )
    click.echo(results[0].directory.parent)
    return FAILED if any(result.status != "ok" for result in results) else 0
