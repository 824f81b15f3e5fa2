"""Reads a picture as a person would see it: upright, over white, and with 8 bits a channel."""

import warnings
from pathlib import Path

import imagecodecs
import numpy
import pi_heif
import tifffile
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from castplan.base.errors import CastplanError
from castplan.cli.terminal import note

MOST_PIXELS = 179_000_000  # Pillow's own limit is the same, to three digits.

# Pillow tells a format by the content, and would hand PostScript to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_MARK, _PNG_DEPTH_AT = b"\x89PNG", 24
_WHITE_OF_16_BITS = 65535
_AS_ARRAYS = "Scale it as the model expects, and give it as a .npy or .npz file."

pi_heif.register_heif_opener()


def read_image(path: Path, mode: str = "RGB") -> Image.Image:
    """`mode` is Pillow's name for the channels that the model takes."""
    with path.open("rb") as file:
        start = file.read(_PNG_DEPTH_AT + 1)
    if start.startswith(_TIFF_MARKS) and (deep := _deep_tiff(path)):
        image = deep
    else:
        is_deep_png = start.startswith(_PNG_MARK) and start[_PNG_DEPTH_AT:] == bytes([16])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # It starts at half of the limit.
                image = _with_pillow(path, is_deep_png)
        except Image.DecompressionBombError as error:
            raise _too_large(path, 2 * (Image.MAX_IMAGE_PIXELS or 0)) from error
        except UnidentifiedImageError as error:
            raise CastplanError(
                f"Cannot read {path}: it is damaged, or is in none of the formats {', '.join(_FORMATS)}. Save it again "
                "as PNG."
            ) from error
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
        # Pillow stretches the depth that a header states to 16 bits.
        white = 1 if pixels.dtype.kind == "f" else _WHITE_OF_16_BITS
        return _in_8_bits(path, pixels, (white, white), stored.getexif().get(ExifTags.Base.Orientation, 1))


def _deep_tiff(path: Path) -> Image.Image | None:
    """None for 8 bits a channel or fewer. Pillow cannot open most of the others."""
    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        if numpy.max(page.bitspersample) <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
            return None
        if page.imagewidth * page.imagelength > MOST_PIXELS:
            raise _too_large(path, MOST_PIXELS)
        kinds = tifffile.PHOTOMETRIC
        colours = {kinds.MINISBLACK: 1, kinds.MINISWHITE: 1, kinds.RGB: 3}.get(kinds(page.photometric))
        has_alpha = tuple(page.extrasamples) in ((tifffile.EXTRASAMPLE.UNASSALPHA,), (tifffile.EXTRASAMPLE.ASSOCALPHA,))
        if colours is None or page.samplesperpixel != colours + has_alpha or page.imagedepth > 1:
            raise CastplanError(f"{path} has {page.samplesperpixel} channels that are not grey or RGB. {_AS_ARRAYS}")
        _note_frames(path, len(file.pages))
        pixels = page.asarray()
        pixels = numpy.moveaxis(pixels, 0, -1) if page.axes.startswith("S") else pixels
        whites = _whites_of(page)
        if page.photometric == kinds.MINISWHITE:
            if pixels.dtype.kind != "u" or has_alpha:
                raise CastplanError(f"{path} stores 0 as white, and does not say what black is. {_AS_ARRAYS}")
            pixels = whites[0] - pixels.astype(numpy.float64)
        is_premultiplied = tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples
        return _in_8_bits(path, pixels, whites, int(page.tags.valueof("Orientation", 1)), is_premultiplied)


def _whites_of(page: tifffile.TiffPage) -> tuple[float, float]:
    """The values that stand for white and for opaque. A tag may say that fewer bits are used than are stored."""
    if page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP:
        return 1, 1
    depth = int(numpy.max(page.bitspersample)) - (page.sampleformat == tifffile.SAMPLEFORMAT.INT)
    stated = numpy.atleast_1d(page.tags.valueof("MaxSampleValue", 0))
    # Some programs write the brightest pixel there, which is no depth.
    white, opaque = (
        largest if largest in (2**bits - 1 for bits in range(8, depth)) else 2**depth - 1
        for largest in (int(stated[0]), int(stated[-1]))
    )
    return white, opaque


def _in_8_bits(
    path: Path, pixels: numpy.ndarray, whites: tuple[float, float], orientation: int, is_premultiplied: bool = False
) -> Image.Image:
    """`whites` are the values that stand for white and for opaque."""
    channels = numpy.atleast_3d(pixels)
    count = 1 if channels.shape[2] < 3 else 3
    colours, alpha = channels[..., :count], channels[..., count:]
    white, opaque = whites
    _check_range(path, colours, white)
    if alpha.size:
        _check_range(path, alpha, opaque)
    bands = [_band(colours[..., number], white) for number in range(count)]
    bands += [_band(alpha[..., 0], opaque)] if alpha.size else []
    mode = ("L" if count == 1 else "RGB") + ("A" if alpha.size else "")
    image = Image.merge(mode.replace("A", "a") if is_premultiplied else mode, bands).convert(mode)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return image


def _band(values: numpy.ndarray, white: float) -> Image.Image:
    return Image.fromarray((values * numpy.float32(255 / white)).round().astype(numpy.uint8))


def _check_range(path: Path, values: numpy.ndarray, white: float) -> None:
    least, most = values.min().item(), values.max().item()
    # Programs store ordinary pictures in 32-bit integers, and nothing but black would be left of those.
    is_lost = white > _WHITE_OF_16_BITS and 0 < most < white / 255
    if is_lost or not 0 <= least <= most <= white:
        raise CastplanError(
            f"{path} has values from {least:g} to {most:g}, but its format has 0 for black and {white} for white. "
            f"{_AS_ARRAYS}"
        )


def _too_large(path: Path, limit: int) -> CastplanError:
    return CastplanError(f"{path} has more than {limit:,} pixels, the limit for an image. Make it smaller.")


def _note_frames(path: Path, count: int) -> None:
    if count > 1:
        note(f"{path} holds {count} frames or pages, and only the first is read.")
