"""`ferrule report`."""

from typing import Annotated

import typer

from ferrule.cli.db import Device, Kernels
from ferrule.cli.output import note, quiet_endings, say


def report(
    output: Annotated[str, typer.Option("-o", "--output", metavar="FILE", help="The page, or - for standard output.")],
    kernel: Kernels = None,
    device: Device = "",
) -> None:
    """Write one HTML page with each kernel's winners, timings and rejected configs."""
    with quiet_endings():
        from ferrule.cli.db_access import check_output, nothing_in, reading, writing
        from ferrule.report.html_page import MAX_KEYS, gather, render
        from ferrule.store.labels import counted
        from ferrule.store.tuning_results import ResultFilter

        selection = ResultFilter(kernel or (), device)
        with reading() as catalog:
            check_output(output, catalog)
            page = gather(catalog, selection)
            if not page.sections:
                raise nothing_in(catalog, selection, "Nothing was written.")
        with writing(output) as file:
            file.writelines(render(page))
        if output != "-":
            say(f"Wrote {counted(page.keys, 'key')} of {counted(page.kernels, 'kernel')} to {output}.")
        if page.left_out:
            note(
                f"A page holds {MAX_KEYS} keys, so {page.left_out:,} are left out. Narrow it with --kernel or --device."
            )
