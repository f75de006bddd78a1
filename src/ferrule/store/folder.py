"""Where ferrule keeps its files."""

from pathlib import Path

from ferrule.settings import current


def cache_folder() -> Path:
    if chosen := current().cache_dir:
        return chosen
    import platformdirs

    return platformdirs.user_cache_path("ferrule")
