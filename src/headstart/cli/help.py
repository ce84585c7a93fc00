"""--help as plain text in sections. Typer's own tables cut long flags short at 80 columns."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand


class SectionedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                default = f"{parameter.param_type_name.title()}s"
                sections[getattr(parameter, "rich_help_panel", None) or default].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)
