"""Reads a picture as a person would see it: upright, over white, and with 8 bits a channel."""

from pathlib import Path

import imagecodecs
import numpy
import pi_heif
import tifffile
from PIL import ExifTags, Image, ImageOps

from castplan.base.errors import CastplanError
from castplan.cli.terminal import note

MOST_PIXELS = 179_000_000  # Pillow's own limit is the same, to three digits.

# Pillow tells a format by the content, and would hand PostScript to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_MARK, _PNG_DEPTH_AT = b"\x89PNG", 24
_USUAL_WHITES = (255, 1023, 4095, 65535)
_AS_ARRAYS = "Scale it as the model expects, and give it as a .npy or .npz file."

pi_heif.register_heif_opener()


def read_image(path: Path, mode: str = "RGB") -> Image.Image:
    """`mode` is Pillow's name for the channels that the model takes."""
    with path.open("rb") as file:
        start = file.read(_PNG_DEPTH_AT + 1)
    if start.startswith(_TIFF_MARKS) and (deep := _deep_tiff(path)):
        image = deep
    else:
        image = _with_pillow(path, is_deep_png=start.startswith(_PNG_MARK) and start[_PNG_DEPTH_AT] == 16)
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _with_pillow(path: Path, is_deep_png: bool) -> Image.Image:
    with Image.open(path, formats=_FORMATS) as stored:
        if stored.format != "MPO":  # A camera's further frames are previews and depth maps.
            _note_frames(path, getattr(stored, "n_frames", 1))
        if is_deep_png:  # Pillow keeps only the upper byte of a colour.
            pixels = imagecodecs.png_decode(path.read_bytes())
        elif stored.mode.startswith(("I", "F")):  # Converting these would clip them at 255.
            pixels = numpy.asarray(stored)
        else:
            stored.load()
            return stored.copy()
        return _in_8_bits(path, pixels, stored.getexif().get(ExifTags.Base.Orientation, 1))


def _deep_tiff(path: Path) -> Image.Image | None:
    """None for 8 bits a channel or fewer. Pillow cannot open most of the others."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if numpy.max(page.bitspersample) <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
            return None
        if page.imagewidth * page.imagelength > MOST_PIXELS:
            raise CastplanError(
                f"{path} has more than {MOST_PIXELS:,} pixels, the limit for an image. Make it smaller."
            )
        kinds = tifffile.PHOTOMETRIC
        colours = {kinds.MINISBLACK: 1, kinds.MINISWHITE: 1, kinds.RGB: 3}.get(kinds(page.photometric))
        has_alpha = tuple(page.extrasamples) in ((tifffile.EXTRASAMPLE.UNASSALPHA,), (tifffile.EXTRASAMPLE.ASSOCALPHA,))
        if colours is None or page.samplesperpixel != colours + has_alpha or page.imagedepth > 1:
            raise CastplanError(f"{path} has {page.samplesperpixel} channels that are not grey or RGB. {_AS_ARRAYS}")
        _note_frames(path, len(file.pages))
        pixels = page.asarray()
        pixels = numpy.moveaxis(pixels, 0, -1) if page.axes.startswith("S") else pixels
        if page.photometric == kinds.MINISWHITE:
            if pixels.dtype.kind != "u" or has_alpha:
                raise CastplanError(f"{path} stores 0 as white, and does not say what black is. {_AS_ARRAYS}")
            pixels = (2**page.bitspersample - 1) - pixels
        is_premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        return _in_8_bits(path, pixels, int(page.tags.valueof("Orientation", 1)), is_premultiplied)


def _in_8_bits(path: Path, pixels: numpy.ndarray, orientation: int, is_premultiplied: bool = False) -> Image.Image:
    channels = numpy.atleast_3d(pixels)
    count = 1 if channels.shape[2] < 3 else 3
    colours, alpha = channels[..., :count], channels[..., count:]
    white = _white_of(path, colours)
    bands = [_band(colours[..., number], white) for number in range(count)]
    bands += [_band(alpha[..., 0], _white_of(path, alpha))] if alpha.size else []
    mode = ("L" if count == 1 else "RGB") + ("A" if alpha.size else "")
    image = Image.merge(mode.replace("A", "a") if is_premultiplied else mode, bands).convert(mode)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


def _band(values: numpy.ndarray, white: float) -> Image.Image:
    return Image.fromarray((values * numpy.float32(255 / white)).round().astype(numpy.uint8))


def _white_of(path: Path, values: numpy.ndarray) -> float:
    """Cameras and scanners store 10 or 12 bits in 16, and programs store bytes as floats, and no header says so."""
    least, most = values.min().item(), values.max().item()
    is_float = values.dtype.kind == "f"
    declared = 1 if is_float else numpy.iinfo(values.dtype).max
    white = min((each for each in (declared, *_USUAL_WHITES) if each >= most), default=None)
    # A picture that would come out nearly black is on some other scale.
    is_too_dark = white is not None and most < white / 16 and (is_float or white > 255) and white != 1
    if white is None or is_too_dark or not least >= 0:
        raise CastplanError(
            f"{path} has values from {least:g} to {most:g}, so there is no telling which is black and which is white. "
            f"{_AS_ARRAYS}"
        )
    if white != declared and most:
        note(f"{path} is read with {white} as white, because its values go up to {most:g}.")
    return white


def _note_frames(path: Path, count: int) -> None:
    if count > 1:
        note(f"{path} holds {count} frames or pages, and only the first is read.")
