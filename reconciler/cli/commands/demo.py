import click


@click.command()
@click.option("--keep", is_flag=True, help="Then run the daemon, and keep everything up until Ctrl-C.")
def command(keep: bool) -> None:
    """Everything runs on loopback, needs no root, and is gone afterwards. The first run fetches both programs from
    conda-forge, which needs the `demo` extra; SANDBOX_CONSUL and SANDBOX_NOMAD name binaries to use instead.

    \b
    Example:
      consul-reconciler demo --keep
    """
    from reconciler.cli.output import say
    from reconciler.sandbox.demo import run_demo

    run_demo(say, keep=keep)
