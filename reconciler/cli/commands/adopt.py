import shlex
from pathlib import Path
from typing import Any

import click

from reconciler.cli.context import CommandContext, execute, settings_from
from reconciler.cli.options import options
from reconciler.cli.output import printable, say, say_json, say_warnings
from reconciler.jobs.adopt.adoption import Adopter, Adoption
from reconciler.jobs.adopt.files import write_files
from reconciler.jobs.adopt.nomad_job import read_job
from reconciler.jobs.files.parse.values import SIGNALS
from reconciler.model.errors import ConfigError, ReconcilerError

_USUAL_FOLDER = Path("/etc/consul-reconciler/jobs")


@click.command()
@click.argument("job_id", metavar="JOB")
@click.option("--namespace", envvar="NOMAD_NAMESPACE", default="default", metavar="NAME", help="The job's. [default]")
@click.option(
    "--source",
    type=click.Choice(["key", "variable", "file"]),
    help="Where the daemon reads each template. [key; with --no-consul, variable]",
)
@click.option("--signal", default="", metavar="NAME", help="Send this after an edit, in place of Nomad's change_mode.")
@click.option("--write", is_flag=True, help="Write the files to the jobs folder. It replaces none.")
@options("jobs", "json", "deadline", "no_consul")
def command(job_id: str, *, write: bool, as_json: bool, deadline: float | None, **flags: Any) -> None:
    """It prints a declared job and each template's text, and says what is left to do. It changes nothing in Nomad or
    Consul. Exits 1 if no template can be adopted. `apply` needs no such files.

    \b
    Example:
      consul-reconciler adopt web --write --jobs /etc/consul-reconciler/jobs
    """

    async def read(context: CommandContext) -> Adoption:
        if context.agents.nomad is None:
            raise ConfigError("adopt needs Nomad; unset no_nomad")
        job = await read_job(context.agents.nomad, job_id, chosen["namespace"])
        adoption = Adopter(job, folder, source, signal).adopt()
        await adoption.take_published_texts(context.agents, job.namespace)
        return adoption

    chosen = {name: flags.pop(name) for name in ("namespace", "source", "signal")}
    settings = settings_from(flags)
    source, signal = chosen["source"] or ("variable" if settings.no_consul else "key"), chosen["signal"].upper()
    if source == "key" and settings.no_consul:
        raise ConfigError("--source key needs Consul; use --source variable, or unset no_consul")
    if signal and signal not in SIGNALS:
        raise ConfigError(f"--signal: {printable(signal)} is not the name of a signal; write it as SIGHUP")
    if write and settings.jobs is None:
        raise ConfigError(f"--write needs the jobs folder; add --jobs {_USUAL_FOLDER}")
    folder = (settings.jobs or _USUAL_FOLDER).absolute()
    adoption = execute(settings, read, deadline)
    say_warnings(adoption.warnings)
    if not adoption.templates:
        raise ReconcilerError(f"the job {printable(job_id)} has no template that can be adopted")
    written = write_files(adoption) if write else []
    if as_json:
        say_json(_as_json(adoption, written))
        return
    for path, text in adoption.files.items():
        if write:
            say(f"Wrote {path}" if path in written else f"{path} is already there")
        else:
            say(f"==> {path} <==")
            say("".join("\t".join(map(printable, line.split("\t"))) + "\n" for line in text.splitlines()))
    shared = ["--jobs", str(folder), *(["--no-consul"] if flags["no_consul"] else [])]
    shared += ["--config", str(flags["config"])] if flags["config"] else []
    # The namespace is always named, because the shell that it is pasted into may set another.
    own = [word for name, value in chosen.items() if value for word in (f"--{name}", value)]
    job = ["--", job_id] if job_id.startswith("-") else [job_id]
    again = ["consul-reconciler", "adopt", "--write", *own, *shared, *job]
    say("\nWhat is left to do:" if write else "What is left to do:")
    for number, (words, commands) in enumerate(_steps(adoption, None if write else again, shared), 1):
        say("\n".join([f"{number}. {words}", *(f"     {printable(shlex.join(argv))}" for argv in commands)]))


def _steps(adoption: Adoption, write: list[str] | None, flags: list[str]) -> list[tuple[str, list[list[str]]]]:
    puts = [list(template.put) for template in adoption.templates if template.put]
    what = adoption.file.name + ("" if puts else f" and {adoption.file.stem}/")
    validate = (
        f"Set validate = [...] in {adoption.file.name}, to a command on the host that checks the file.\n"
        "   Without it, a task that ignores a bad file looks healthy, and the text reaches every client."
    )
    copy = f"Copy {what} to the daemon's jobs folder on each client that may run the job. To check one:"
    edit = "Edit a template's file, and publish it to every client:"
    return [
        *([("Write these files:", [write])] if write else []),
        *([("Read the warnings above, and do what they say.", [])] if adoption.warnings else []),
        (validate, []),
        (copy, [["consul-reconciler", "doctor", *flags]]),
        (edit, puts) if puts else ("Edit a template's file on each client.", []),
    ]


def _as_json(adoption: Adoption, written: list[Path]) -> dict[str, object]:
    return {
        "file": str(adoption.file),
        "text": adoption.text,
        "templates": [
            {"task": t.task, "destination": t.destination, "file": str(t.file), "text": t.text, "put": t.put}
            for t in adoption.templates
        ],
        "written": list(map(str, written)),
        "warnings": adoption.warnings,
    }
