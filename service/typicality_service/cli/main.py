"""The `typicality` command. Each subcommand imports its own dependencies, so that --help stays fast."""

import os
import sys
from collections.abc import Sequence

from cyclopts import App, ArgumentCollection, CoercionError, CycloptsError, Parameter

import typicality
from typicality_service.cli import audit, indexes, operations, tokens


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 1 for an error, 2 for invalid usage, 3 for a failed audit."""
    try:
        app = create_app()
        _require_command(app, arguments)
        app(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has exited
        # Otherwise Python's final flush of stdout fails too, and prints an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except CycloptsError as error:
        print(f"typicality: {error}", file=sys.stderr)
        # cyclopts wraps the errors that BuildParams and ReadOptions raise for a well-formed value.
        return 1 if isinstance(error.__cause__, typicality.TypicalityError) else 2
    except (typicality.TypicalityError, OSError) as error:
        print(f"typicality: {error}", file=sys.stderr)
        return 1
    except audit.LimitExceededError as error:
        print(f"typicality: {error}", file=sys.stderr)
        return 3
    except KeyboardInterrupt:
        return 130
    return 0


def create_app() -> App:
    app = App(
        name="typicality",
        help=typicality.__doc__,
        version=typicality.__version__,
        # A column name is never parsed as JSON, and the last occurrence of a single-valued flag applies.
        default_parameter=Parameter(json_list=False, negative_iterable=(), allow_repeating=True),
        config=_check_integer_flags,
        help_format="plaintext",  # the other formats import a markup parser, which slows --help
        result_action="return_none",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for name, command in (indexes.COMMANDS | {"audit": audit.audit_index} | operations.COMMANDS).items():
        app.command(command, name=name)
    token_app = App(name="token", help="Create, list and revoke tokens.")
    for name, command in tokens.COMMANDS.items():
        token_app.command(command, name=name)
    app.command(token_app)
    return app


def _require_command(app: App, arguments: Sequence[str] | None) -> None:
    """Raise for `typicality` or `typicality token` alone, for which cyclopts would exit with status 0."""
    _, apps, remaining_arguments = app.parse_commands(arguments)
    if apps[-1].default_command is None and not remaining_arguments:
        raise CycloptsError(msg="a command is required; --help lists the commands")


def _check_integer_flags(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Raise for a value such as `--skip 1.5`, which cyclopts would round."""
    for argument in arguments:
        if argument.hint not in (int, int | None):
            continue
        for token in argument.tokens:
            try:
                int(token.value)
            except ValueError:
                raise CoercionError(argument=argument, token=token, target_type=int) from None
