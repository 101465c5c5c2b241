import click

from reconciler.config.shipped import policy_names, policy_rules
from reconciler.model.errors import ConfigError


@click.command()
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """\b
    Example:
      consul-reconciler policy consul-node | consul acl policy create -name consul-reconciler-node -rules -
    """
    names = policy_names()
    if name is None:
        click.echo("\n".join(names))
    elif (stem := name.removesuffix(".hcl")) in names:
        click.echo(policy_rules(stem), nl=False)
    else:
        raise ConfigError(f"no policy is named {name!r}; use one of {', '.join(names)}")
