"""`run`, the daemon."""

from pathlib import Path
from typing import Any

import click

from callwarden.cli import options
from callwarden.cli.signals import Signals


class _CommandWithChild(click.Command):
    """What follows `--` is a command to watch, not more inputs."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])


@click.command(cls=_CommandWithChild)
@click.argument("inputs", nargs=-1, type=options.PATH, metavar="[INPUT... | -- COMMAND...]")
@options.config
@click.option("--model", "-m", type=options.PATH, metavar="BUNDLE", help="The model bundle.")
@click.option("--follow", type=options.PATH, metavar="FILE", help="Read this log, and keep reading as it grows.")
@click.option("--rotated-dir", type=options.PATH, metavar="DIR", help="The followed log's olddir in logrotate.")
@options.source
@options.policy
@options.cgroup
@options.profile
@click.option("--broker", metavar="URL", help="mqtts://HOST[:PORT]. Without one, findings are printed.")
@click.option("--ca-file", type=options.PATH, metavar="FILE", help="Trust this CA, instead of the system's.")
@click.option("--fleet", help="The fleet's name in topics.  [default: default]")
@click.option("--device-id", help="This device's name in topics.  [default: the host name]")
@click.option("--state-dir", type=options.PATH, metavar="DIR", help="The directory for persistent state.")
@click.option("--all-verdicts", is_flag=True, default=None, help="Publish every verdict, not only findings.")
@click.option("--health-seconds", type=float, help="The period of health reports.  [default: 300]")
@options.add_parser_options
@click.pass_context
def run(context: click.Context, /, inputs: tuple[Path, ...], config: Path | None, **flags: Any) -> None:
    """Watch calls, and report findings over MQTT.

    Watches the whole device live, unless it is given a cgroup, a command, a log to follow or INPUTs.
    The rules always apply. With no model it also learns, if it has a state directory. SIGHUP reloads the
    settings, policy and model.
    """
    signals = Signals(reload_on_hangup=True)

    from callwarden.config import Settings
    from callwarden.daemon.factory import create_daemon
    from callwarden.sources.factory import open_source
    from callwarden.system.array_allocator import install_raw_allocator

    def load_settings() -> Settings:
        return Settings.load(config, flags | {"fields": flags["fields"] or None})

    install_raw_allocator()
    settings = load_settings()
    source = open_source(settings, inputs, context.meta["command"], lambda: signals.is_stop_requested)
    create_daemon(settings, source).run(lambda: load_settings() if signals.pop_reload_request() else None)
