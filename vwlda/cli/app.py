"""The Typer application, generated from the option dataclasses in `vwlda.options`.

Typer reads the parameters of a command from the signature of its callback. Each callback here takes `**kwargs`, and
gets a `__signature__` with one parameter per option field, so that no option is declared twice. Typer only parses
numbers and strings. The options class converts and validates them, with the same messages as in the Python API.
"""

import json
from dataclasses import MISSING, Field
from inspect import Parameter, Signature, getdoc
from typing import Annotated, Any

import typer

import vwlda
from vwlda.cli.commands import COMMANDS, CommandSpec
from vwlda.cli.help_text import APP_HELP, COMMAND_PANELS, assign_option_panels, format_epilog
from vwlda.core.messages import escape_control_chars
from vwlda.options.declaration import OptionalPath, OptionSpec, get_option_flags, get_scalar_type

app = typer.Typer(pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]})


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"vwlda {vwlda.__version__}")
        raise typer.Exit


_VERSION_OPTION = typer.Option(
    "--version", metavar="", callback=_print_version, is_eager=True, description="Show the version and exit."
)


@app.callback(invoke_without_command=True, description=APP_HELP)
def _require_command(context: typer.Context, version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Print the help and exit with the status of a usage error if no command was specified."""
    if context.invoked_subcommand is None:
        print(context.get_help())
        raise typer.Exit(2)


def _build_parameter(option: Field[Any], panel: str | None) -> Parameter:
    """Return the Typer parameter for the dataclass field `option`, which `--help` lists under the title `panel`."""
    spec: OptionSpec = option.metadata[OptionSpec]
    default = option.default
    if default is MISSING:  # A positional path can be optional on the command line and required in Python.
        default = None if option.type is OptionalPath else ...  # `...` marks a required parameter.
    annotation = list[str] if spec.is_repeatable else get_scalar_type(option)

    if not (option.kw_only or spec.flags):
        parameter_info = typer.Argument(default, metavar=spec.metavar, description=spec.help)
    else:
        flags = get_option_flags(option)
        if annotation is bool and default is None:  # Three states: on, off and unset.
            flags = (f"{flags[0]}/--no-{flags[0].removeprefix('--')}",)
        parameter_info = typer.Option(
            default,
            *flags,
            metavar=spec.metavar,
            description=spec.help,
            show_default=spec.default_help or True,
            rich_help_panel=panel,
            # If there are no candidates, the shell completes file names.
            autocompletion=lambda: list(spec.choice_help.items() or spec.choices),
        )
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=parameter_info, annotation=annotation)


def _register_command(name: str, command: CommandSpec, panel: str) -> None:
    """Add the command `name` to `app`, listed under the title `panel` in `vwlda --help`."""

    def run_command(as_json: bool = False, **values: Any) -> None:
        # The options are validated first, so that an invalid one fails before the numerical libraries are imported.
        options = command.options_class(**values)
        summary = getattr(vwlda, command.function_name or name)(**values)
        if as_json:
            print(json.dumps(summary, indent=2))
        else:
            for line in command.format_summary(summary, options):
                print(escape_control_chars(line))

    parameters = [_build_parameter(option, title) for option, title in assign_option_panels(command.options_class)]
    if command.has_json_flag:
        json_option = typer.Option(False, "--json", metavar="", description="Print the summary as JSON.")
        parameters.append(Parameter("as_json", Parameter.KEYWORD_ONLY, default=json_option, annotation=bool))
    run_command.__dict__["__signature__"] = Signature(parameters)
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__doc__ = getdoc(command.options_class)
    app.command(name, epilog=format_epilog(name, command.options_class), rich_help_panel=panel)(run_command)


for _panel, _names in COMMAND_PANELS.items():
    for _name in _names:
        _register_command(_name, COMMANDS[_name], _panel)
