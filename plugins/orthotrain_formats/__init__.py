"""Data formats: JSON, CSV, Parquet, Arrow, token files, compression and `save_to_disk`."""

from pathlib import Path

import orthotrain


@orthotrain.hookimpl
def orthotrain_data_format(path: Path) -> "orthotrain.DataFormat | None":
    from orthotrain_formats.suffixes import format_of

    return format_of(path)
