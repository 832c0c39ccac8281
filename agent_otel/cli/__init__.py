"""The `agent-otel` command: `demo`, `show`, `runs`, `diff`, `serve` and `doctor`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from agent_otel.cli import as_json, diff, runs, sources, terminal
from agent_otel.cli.viewer import page
from agent_otel.core.errors import AgentError, ConfigurationError
from agent_otel.telemetry import internals
from agent_otel.traces.assemble import read_runs


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. A failure is one line on standard error."""
    options = _parser().parse_args(argv)
    try:
        status: int = options.command(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has what it wanted, as `head` does. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except (AgentError, OSError) as error:
        terminal.warn(" ".join(str(error).split()))
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-otel", description="Trace agents and see traces.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="run a support agent and show its trace")
    demo.add_argument("--model", metavar="PROVIDER:NAME", help="use a real model, not the script")
    demo.add_argument("--content", action="store_true", help="put messages in the trace")
    demo.add_argument("--save", metavar="FILE", type=Path, help="write the trace as OTLP JSON")
    demo.set_defaults(command=_demo)

    source = "a file, a folder, or a trace id with --from"
    show = commands.add_parser("show", help="show traces as waterfalls, with totals and findings")
    show.add_argument("sources", metavar="SOURCE", nargs="+", help=source)
    show.set_defaults(command=_show)

    listing = commands.add_parser("runs", help="list runs, or sum them up")
    listing.add_argument("sources", metavar="SOURCE", nargs="*", help=source)
    listing.add_argument("--by", metavar="KEY", help="agent, model, tool or any attribute")
    listing.add_argument("--failed", action="store_true", help="only failed or unfinished runs")
    listing.add_argument("--since", type=sources.period, help="such as 30m or 7d; --from takes 1h")
    listing.add_argument("--service", help="only runs of this service")
    listing.add_argument("--limit", type=int, default=10_000, help="the most traces to fetch")
    listing.set_defaults(command=runs.main)

    compare = commands.add_parser("diff", help="compare two runs, or two sets of runs")
    compare.add_argument("a", metavar="A", help=source)
    compare.add_argument("b", metavar="B", help="the same")
    compare.set_defaults(command=diff.main)

    for command in (show, listing, compare):
        sources.add_options(command)
    for command in (demo, show):
        command.add_argument("--html", metavar="OUT", type=Path, help="also write a page")

    serve = commands.add_parser("serve", help="receive OTLP, and show the runs live in a browser")
    serve.add_argument("--port", type=int, default=4318, help="4318 by default; 0 takes a free one")
    serve.add_argument("--save", metavar="FILE", type=Path, help="keep spans as OTLP JSON Lines")
    serve.add_argument("--memory", metavar="MB", type=int, default=500, help="500 by default")
    serve.add_argument("--host", default="127.0.0.1", help="whoever reaches it can read prompts")
    serve.add_argument(
        "--allow-host", metavar="NAME", action="append", default=[], help="answer to this name too"
    )
    serve.set_defaults(command=_serve)

    doctor = commands.add_parser("doctor", help="check the export settings and send a test span")
    doctor.set_defaults(command=_doctor)
    return parser


def _show(options: argparse.Namespace) -> int:
    for source in options.sources:
        _check_output(options.html, beside=Path(source))
    given = sources.Sources(options)
    traces = given.traces(options.sources)
    if options.html:  # Files come first: a closed pipe ends the command.
        options.html.write_bytes(page.render(traces))
    if options.json:
        as_json.print_json({"runs": list(map(as_json.run, read_runs(traces)))}, given.gaps)
        return 0
    terminal.print_traces(traces)
    terminal.print_gaps(given.gaps)
    _mention(options.html)
    return 0


def _demo(options: argparse.Namespace) -> int:
    internals.import_sdk()
    from agent_otel.cli import demo

    _check_output(options.html, beside=options.save)
    _check_output(options.save)
    outcome = demo.run(options.model, options.content)
    if options.save:
        options.save.write_bytes(outcome.otlp_json)
    if options.html:
        options.html.write_bytes(page.render(outcome.traces))
    demo.report(outcome)
    _mention(options.save, options.html)
    if outcome.failure:
        raise outcome.failure
    return 0


def _serve(options: argparse.Namespace) -> int:
    from agent_otel.cli.viewer import server

    _check_output(options.save)
    if options.memory < 1:
        raise ConfigurationError("--memory is in megabytes, and must be at least 1.")
    server.serve(options.host, options.port, options.allow_host, options.save, options.memory)
    return 0


def _doctor(options: argparse.Namespace) -> int:
    internals.import_sdk()
    from agent_otel.cli import doctor

    return doctor.main()


def _check_output(path: Path | None, beside: Path | None = None) -> None:
    """Refuse a path before any work is done or any model is paid."""
    if path is None:
        return
    if path.is_dir():
        raise ConfigurationError(f"Cannot write {path}: it is a folder.")
    if not path.parent.is_dir():
        raise ConfigurationError(f"Cannot write {path}: there is no folder {path.parent}.")
    if beside and os.path.realpath(path) == os.path.realpath(beside):
        raise ConfigurationError(f"The page would overwrite the trace {beside}: use another name.")


def _mention(*paths: Path | None) -> None:
    for path in filter(None, paths):
        print("Wrote", terminal.safe(str(path)))
