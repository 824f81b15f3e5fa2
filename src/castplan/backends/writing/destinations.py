"""Where a format's files go: what is refused before anything is written, and what a new file replaces."""

import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from castplan.backends.writing.formats import FORMATS, Format
from castplan.base.errors import CastplanError
from castplan.base.files import check_destination, digest_of, followed, writing
from castplan.base.folders import check_folder_destination
from castplan.base.log import tolerating
from castplan.base.side_files import (
    check_linked_alike,
    check_side_file,
    put_in_place_together,
    receipt_for,
    receipt_in,
)

_METADATA_TAG, _KEY_TAG, _VALUE_TAG = b"\x72", b"\x0a", b"\x12"  # Protobuf's tags for an entry of ONNX's metadata.


def check_output(format: Format, path: Path, is_folder: bool) -> None:
    """Refuses all that can be known without the model."""
    if any("\ud800" <= letter <= "\udfff" for letter in str(path.absolute())):
        raise CastplanError(f"Cannot write {path}: runtimes open only paths that are valid UTF-8. Choose another.")
    if is_folder:
        check_folder_destination(path)
        return
    check_destination(path)
    if format.needs_its_suffix and path.suffix != format.suffix:
        wanted = path.with_suffix(str(format.suffix)).name
        raise CastplanError(f"The {format.name} format needs a name that ends in {format.suffix}. Use {wanted}.")
    with writing(path):
        _check_side_files(format, path, [format.weights_beside(path)] if format.always_splits else [])


def put_in_place_with_side_files(format: Format, draft: Path, path: Path, side_drafts: Sequence[Path]) -> None:
    sides = [path.with_name(side_draft.name) for side_draft in side_drafts]
    _check_side_files(format, path, sides)
    older = {side for side in sides if side.exists()}
    if digests := receipt_in(path):
        places = {side for other in FORMATS.values() for name in (path, followed(path)) for side in other.beside(name)}
        older |= {side for side in places - older if os.path.isfile(side) and digest_of(side) in digests}
    put_in_place_together(draft, path, side_drafts, sorted(older))


def add_receipt(format: Format, draft: Path, side_drafts: Sequence[Path]) -> None:
    """Appends the receipt for the side files to the draft, in a form that the format's loader passes over."""
    if not side_drafts:
        return
    receipt = receipt_for(side_drafts).encode()
    with draft.open("ab") as file:
        if format.name == "onnx":
            file.write(_field(_METADATA_TAG, _field(_KEY_TAG, b"castplan") + _field(_VALUE_TAG, receipt)))
        else:
            file.write(b"\n<!-- " + receipt + b" -->\n")


def _check_side_files(format: Format, path: Path, sides: Sequence[Path | None]) -> None:
    """People load a file of state if it is there, so a stranger of that name is in the way even if none is written."""
    for side in filter(None, sides):
        check_linked_alike(path, side)
        check_side_file(path, side, _reads)
    if (state := format.state_beside(path)) and state not in sides and os.path.exists(state):
        check_side_file(path, state, _reads)


def _reads(model: Path, side: Path) -> bool:
    """Whether a model that has no receipt keeps its weights in this file."""
    if side.suffix == ".data":
        from castplan.onnxlib.files import data_files, read_model

        with tolerating("The older file is no whole ONNX model.", CastplanError):
            return side in data_files(read_model(model), model)
    if side.suffix == ".bin":
        with tolerating("The older file is no OpenVINO model.", ElementTree.ParseError, KeyError, ValueError):
            constants = ElementTree.parse(model).findall(".//layer[@type='Const']/data")
            ends = (int(constant.attrib["offset"]) + int(constant.attrib["size"]) for constant in constants)
            return max(ends, default=0) == side.stat().st_size
    return False


def _field(tag: bytes, content: bytes) -> bytes:
    """Protobuf gives a length in groups of seven bits, and two are enough for a receipt."""
    low, high = len(content) & 0x7F, len(content) >> 7
    return tag + (bytes([low | 0x80, high]) if high else bytes([low])) + content
