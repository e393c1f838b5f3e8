"""Opens a folder as whatever it holds."""

from sweeper.core.errors import InputError
from sweeper.results.run import RunResults
from sweeper.results.study import Study
from sweeper.results.universal import DIRECTORY, UniversalResults
from sweeper.store.folder import describe_error, open_folder
from sweeper.store.reader import read_manifest, read_run
from sweeper.store.study import read_members


def open_study(location: str) -> Study | None:
    members = read_members(folder := open_folder(location))
    return Study(str(folder), members) if members else None


def open_universals(location: str) -> UniversalResults | None:
    manifest = read_manifest(folder := open_folder(location))
    try:
        stored = read_run(folder) if manifest and manifest.kind == "universal" else None
    except OSError as error:
        raise InputError(f"Cannot read {location}: {describe_error(error)}.") from None
    return UniversalResults(stored) if stored else None


def open_universals_inside(run: RunResults) -> UniversalResults | None:
    return open_universals(f"{run.location}/{DIRECTORY}")


def open_sweep_around(universals: UniversalResults) -> RunResults | None:
    above, _, name = universals.location.rpartition("/")
    manifest = read_manifest(open_folder(above)) if above and name == DIRECTORY else None
    return RunResults(above) if manifest and manifest.is_sweep else None
