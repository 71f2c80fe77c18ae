"""Data formats: JSON, CSV, Parquet, Arrow, token files, compression, and folders of them."""

from pathlib import Path

import orthotrain


@orthotrain.hookimpl
def orthotrain_data_format(path: Path, release: str | None) -> "orthotrain.DataFormat | None":
    from orthotrain_formats import migration, suffixes

    return migration.format_of(path, release) if release else suffixes.format_of(path)


@orthotrain.hookimpl
def orthotrain_data_folder(
    folder: "orthotrain.DataFolder",
) -> tuple[list["orthotrain.DataFile"], list["orthotrain.DataFile"]]:
    from orthotrain_formats import folders, migration

    return migration.divide(folder) if folder.release else folders.divide(folder)
