"""The three things that a save can make: a file, the folder of a library, and a folder that generates."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from castplan.backends.writing.destinations import check_output, put_in_place_with_side_files
from castplan.backends.writing.formats import Format
from castplan.backends.writing.job import Written
from castplan.backends.writing.library_folders import LibraryFolder
from castplan.base.files import drafting
from castplan.base.folders import replacing_folder
from castplan.base.generation import FILE_NAMES


class File:
    def __init__(self, path: Path, format: Format) -> None:
        self.path, self.format = path, format

    def open(self, drafts: ExitStack) -> Path:
        """The draft that the format is to write. It is gone or in place once `drafts` closes."""
        check_output(self.format, self.path, is_folder=False)
        return drafts.enter_context(drafting(self.path))

    def finish(self, draft: Path, written: Written) -> Written:
        """Puts a verified draft in place. The result has only the notes that this step adds."""
        put_in_place_with_side_files(self.format, draft, self.path, written.companions)
        return replace(written, notes=())

    def files(self, written: Written) -> Sequence[Path]:
        return [self.path, *(self.path.with_name(side.name) for side in written.companions)]


class Folder(File):
    """The folder of a model that generates, which the format fills by itself."""

    def open(self, drafts: ExitStack) -> Path:
        check_output(self.format, self.path, is_folder=True)
        return drafts.enter_context(replacing_folder(self.path))

    def finish(self, draft: Path, written: Written) -> Written:
        return replace(written, notes=())

    def files(self, written: Written) -> Sequence[Path]:
        return sorted(filter(Path.is_file, self.path.rglob("*")))


class FileInAFolder(Folder):
    """The folder of a library. The format writes the model's file, and `library` adds the rest."""

    def __init__(self, path: Path, format: Format, library: LibraryFolder) -> None:
        super().__init__(path, format)
        self._library = library

    def open(self, drafts: ExitStack) -> Path:
        self._file = super().open(drafts) / FILE_NAMES[self.format.name].alone
        return drafts.enter_context(drafting(self._file))

    def finish(self, draft: Path, written: Written) -> Written:
        put_in_place_with_side_files(self.format, draft, self._file, written.companions)
        notes = self._library.complete(self._file.parent)
        return replace(written, notes=notes, how_to_load=self._library.how_to_load(self._file.parent))
