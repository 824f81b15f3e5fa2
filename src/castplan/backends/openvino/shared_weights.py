"""Lets two OpenVINO models read one file of weights, so that what they share is stored once."""

import os
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import numpy

_ALIGNMENT = 64
_WORTH_SHARING = 0.01  # Of all the weights.


def share_weights(keeper: Path, other: Path) -> bool:
    """Moves the weights of `other` into the .bin of `keeper`, and leaves a link to that. False if little is shared."""
    trees = {path: ElementTree.parse(path) for path in (keeper, other)}
    kept, moving = (numpy.memmap(path.with_suffix(".bin"), mode="r") for path in trees)
    by_size = defaultdict(set)
    for data in _constants(trees[keeper]):
        by_size[int(data.attrib["size"])].add(int(data.attrib["offset"]))
    places: dict[tuple[int, int], int | None] = {}
    for start, size in {_place(data) for data in _constants(trees[other])}:
        equal = (
            offset
            for offset in by_size[size]
            if numpy.array_equal(kept[offset : offset + size], moving[start : start + size])
        )
        places[start, size] = next(equal, None)
    shared = sum(size for (_, size), place in places.items() if place is not None)
    if shared < _WORTH_SHARING * (kept.size + moving.size):
        return False

    del kept
    with keeper.with_suffix(".bin").open("ab") as file:
        for start, size in sorted(span for span, place in places.items() if place is None):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            places[start, size] = file.tell()
            file.write(moving[start : start + size].data)
    del moving
    for data in _constants(trees[other]):
        data.set("offset", str(places[_place(data)]))
    trees[other].write(other, encoding="utf-8", xml_declaration=True)
    link, target = other.with_suffix(".bin"), keeper.with_suffix(".bin")
    link.unlink()
    if os.name == "nt":  # A symbolic link needs a privilege there.
        link.hardlink_to(target)
    else:
        link.symlink_to(target.name)
    return True


def _constants(tree: "ElementTree.ElementTree[ElementTree.Element]") -> list[ElementTree.Element]:
    return tree.findall(".//layer[@type='Const']/data")


def _place(data: ElementTree.Element) -> tuple[int, int]:
    return int(data.attrib["offset"]), int(data.attrib["size"])
