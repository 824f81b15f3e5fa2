"""A model's side files, such as its weights: telling them from the user's own, and replacing them with the model.

A model that has side files ends in a receipt, which holds their digests.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from castplan.base.errors import CastplanError
from castplan.base.files import check_destination, digest_of, followed, put_in_place, sync
from castplan.base.scratch import Scratch

RECEIPT = "castplan side files"
_RECEIPT = re.compile(rf"{RECEIPT}:((?: [0-9a-f]{{64}})+)".encode())
_LONGEST_RECEIPT = 1024  # In bytes, with what the format puts after it.
_UNFINISHED = "castplan was stopped while it replaced this file. Save it again.\n"


def receipt_for(sides: Iterable[Path]) -> str:
    return f"{RECEIPT}: {' '.join(map(digest_of, sides))}"


def receipt_in(model: Path) -> list[str] | None:
    """The digests of the side files that castplan wrote with this model, or None if it names none."""
    if not model.is_file():
        return None
    with model.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_RECEIPT, 0))
        found = _RECEIPT.search(file.read())
    return found[1].decode().split() if found else None


def check_side_file(model: Path, side: Path, reads: Callable[[Path, Path], bool]) -> None:
    """Refuses to replace or remove `side` unless it belongs to the older model.

    `reads(model, side)` decides that for a model with no receipt, which another tool may have written.
    """
    check_destination(side)
    if not side.exists():
        return
    digests = receipt_in(model)
    if digests is None and not (model.is_file() and reads(model, side)):
        raise CastplanError(
            f"Cannot write {model}: it needs the name {side.name} beside it, and the file of that name is not part of "
            f"an older {model.name}. Move that file away, or choose another name."
        )
    if digests is not None and digest_of(side) not in digests:
        raise CastplanError(
            f"Cannot write {model}: {side} is not as it was saved with the older {model.name}, and would be lost. "
            "Move that file away, or choose another name."
        )


def check_linked_alike(model: Path, side: Path) -> None:
    """A loader looks for `side` beside the name that it is given, so a link to the model needs one to that too."""
    if model.is_symlink() and not side.is_symlink():
        raise CastplanError(
            f"Cannot write {model}: it is a link and {side} is not, so {followed(model)} would be left without "
            f"its weights. Save to that path itself, or make {side.name} a link too."
        )


def put_in_place_together(draft: Path, model: Path, side_drafts: Sequence[Path], older_sides: Sequence[Path]) -> None:
    """Replaces the model and its side files, or on any exception puts the older ones back.

    A model beside another's weights would load and give wrong answers. So meanwhile its name goes to a note that no
    runtime loads, whose receipt lets the next save replace whichever side files a kill has left.
    """
    if not side_drafts and not older_sides:
        put_in_place(draft, model)
        return
    for finished in (draft, *side_drafts):
        sync(finished)
    with ExitStack() as folders:

        def spare_for(path: Path) -> Path:
            """A link may lead to another disk, where a rename cannot reach."""
            return folders.enter_context(Scratch(followed(path).parent)) / "spare"

        target, older, note = followed(model), spare_for(model), spare_for(model)
        note.write_text(_UNFINISHED + receipt_for([*older_sides, *side_drafts]), encoding="ascii")
        if target.exists():
            shutil.copy2(target, older)
        set_aside = {followed(side): spare_for(side) for side in older_sides}
        sides = {followed(model.with_name(side_draft.name)): side_draft for side_draft in side_drafts}
        waiting = {side: Path(shutil.move(side_draft, spare_for(side))) for side, side_draft in sides.items()}
        try:
            put_in_place(note, model)
            for side, spare in set_aside.items():
                side.replace(spare)
            for side, newer in waiting.items():
                put_in_place(newer, side, like=set_aside.get(side))
            put_in_place(draft, model)
        finally:
            if draft.exists() and not note.exists():
                _put_back(target, older, set_aside, [side for side, newer in waiting.items() if not newer.exists()])


def _put_back(model: Path, older: Path, set_aside: Mapping[Path, Path], newer_sides: Sequence[Path]) -> None:
    for side in newer_sides:
        side.unlink()
    for side, spare in set_aside.items():
        if spare.exists():
            spare.replace(side)
    if older.exists():
        older.replace(model)
    else:
        model.unlink()
