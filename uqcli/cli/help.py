"""Help pages that show metavars, where Typer would show Python types such as `<bool>`."""

from typing import Any, override

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption


class Command(TyperCommand):
    """A subcommand."""

    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types(self.get_params(ctx))
        super().format_help(ctx, formatter)

    @override
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (item for item in self.params if isinstance(item, TyperArgument))
        return ["[OPTIONS]", *(argument.display_name_raw for argument in arguments)]


class Group(TyperGroup):
    """The application."""

    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


def _hide_types(parameters: list[Any]) -> None:
    for parameter in parameters:
        metavar = parameter.metavar if isinstance(parameter, TyperOption) else None
        parameter.display_type_rich = lambda ctx, metavar=metavar: metavar
