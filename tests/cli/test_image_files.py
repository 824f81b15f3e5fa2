"""Pictures as cameras, scanners and programs store them. Most show the same four grey squares."""

from pathlib import Path

import imagecodecs
import numpy
import pytest
import tifffile
from PIL import Image

import castplan
from castplan.cli.image_files import read_image
from castplan.cli.sample_paths import sample_paths

GREY = numpy.kron(numpy.array([[0, 51], [153, 255]], numpy.uint8), numpy.ones((16, 16), numpy.uint8))
RGB = numpy.dstack([GREY] * 3)
COLOURED = numpy.dstack([GREY, GREY.T, 255 - GREY])


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, mode="RGB"):
    return numpy.asarray(read_image(Path(name), mode))


def scaled(pixels, dtype, white):
    values = pixels / 255 * white
    return (values if dtype.startswith("float") else values.round()).astype(dtype)


@pytest.mark.parametrize("mode", ["L", "LA", "RGBA", "P"])
def test_a_png_in_any_mode(mode):
    Image.fromarray(GREY).convert(mode).save("i.PNG")
    assert numpy.array_equal(read("i.PNG"), RGB)
    assert numpy.array_equal(read("i.PNG", "L"), GREY)


@pytest.mark.parametrize("brightest", [255, 1023, 4095, 65535])
@pytest.mark.parametrize(("stored", "seen"), [(GREY, RGB), (COLOURED, COLOURED)], ids=["grey", "colour"])
def test_a_dark_picture_of_16_bits_stays_dark(stored, seen, brightest):
    pixels = scaled(stored, "uint16", brightest)
    Path("i.png").write_bytes(imagecodecs.png_encode(pixels))
    tifffile.imwrite("i.tif", pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
    for name in ("i.png", "i.tif"):
        assert numpy.abs(read(name) - seen * (brightest / 65535)).max() <= 0.51


@pytest.mark.parametrize(("stated", "white"), [(4095, 4095), (3000, 65535)])
def test_a_tiff_may_state_that_it_uses_fewer_bits(stated, white):
    tifffile.imwrite("i.tif", scaled(GREY, "uint16", 3000), extratags=[("MaxSampleValue", "H", 1, stated)])
    assert numpy.abs(read("i.tif") - RGB * (3000 / white)).max() <= 0.55


def test_a_picture_with_too_many_pixels_is_called_that():
    Path("wide.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(castplan.CastplanError, match=r"wide\.pgm has more than 178,956,970 pixels.*Make it smaller"):
        read("wide.pgm")


@pytest.mark.parametrize(
    ("dtype", "white"),
    [("float16", 1), ("float32", 1), ("float64", 1), ("uint16", 65535), ("int16", 32767), ("uint32", 2**32 - 1)],
)
def test_a_tiff_of_any_kind_of_number(dtype, white):
    tifffile.imwrite("grey.tif", scaled(GREY, dtype, white), compression="lzw", byteorder=">")
    tifffile.imwrite("colour.tif", scaled(COLOURED, dtype, white), photometric="rgb")
    planes = numpy.moveaxis(scaled(COLOURED, dtype, white), -1, 0)
    tifffile.imwrite("planes.tif", planes, photometric="rgb", planarconfig="separate")
    assert numpy.array_equal(read("grey.tif"), RGB)
    assert numpy.array_equal(read("colour.tif"), COLOURED)
    assert numpy.array_equal(read("planes.tif"), COLOURED)


def test_a_tiff_that_stores_white_as_0_and_a_pgm_of_12_bits():
    tifffile.imwrite("i.tif", scaled(255 - GREY, "uint16", 65535), photometric="miniswhite")
    Path("i.pgm").write_bytes(b"P5 32 32 4095\n" + scaled(GREY, ">u2", 4095).tobytes())
    assert numpy.array_equal(read("i.tif"), RGB)
    assert numpy.array_equal(read("i.pgm"), RGB)


@pytest.mark.parametrize("values", [[-1000, 3000], [-1, 1], [0, 1.5], [0, 255], [0, numpy.nan], [0, 200]], ids=str)
def test_values_on_no_usual_scale_are_refused(values):
    tifffile.imwrite("scan.tif", numpy.array([values], "int32" if values == [0, 200] else "float32"))
    with pytest.raises(castplan.CastplanError, match=r"scan\.tif has values from"):
        read("scan.tif")


def test_bands_that_are_not_colours_are_refused():
    tifffile.imwrite("bands.tif", numpy.ones((4, 4, 6), "uint16"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(castplan.CastplanError, match=r"bands\.tif has 6 channels"):
        read("bands.tif")


def test_what_is_transparent_shows_white():
    ink = numpy.dstack([0 * RGB, 255 - GREY])  # Black everywhere, so that only its opacity shows the picture.
    Image.fromarray(ink).save("rgba.png")
    Image.fromarray(ink[..., 2:]).save("la.png")
    Path("deep.png").write_bytes(imagecodecs.png_encode(scaled(ink, "uint16", 65535)))
    tifffile.imwrite("deep.tif", scaled(ink, "float32", 1), photometric="rgb", extrasamples=["assocalpha"])
    keyed = numpy.where(GREY == 255, 7, GREY)
    Image.fromarray(keyed).save("keyed.png", transparency=7)
    Image.fromarray(keyed).convert("P").save("palette.png", transparency=7)
    Image.fromarray(keyed.astype("uint16") * 257).save("deep-keyed.png", transparency=7 * 257)
    for path in Path().iterdir():
        assert numpy.array_equal(read(path), RGB), path
    assert numpy.array_equal(read("rgba.png", "RGBA"), ink)


def test_a_turned_picture_is_set_upright():
    exif = Image.Exif()
    exif[274] = 6  # It must be turned clockwise.
    turned = numpy.rot90(GREY).copy()
    for suffix in ("png", "tif"):
        Image.fromarray(turned).save(f"plain.{suffix}", exif=exif)
        Image.fromarray(scaled(turned, "uint16", 65535)).save(f"deep.{suffix}", exif=exif)
    for path in Path().iterdir():
        assert numpy.array_equal(read(path), RGB), path


def test_a_folder_of_photographs_drops_no_file_in_silence(capsys):
    Image.fromarray(RGB).save("a.jfif", quality=95)
    Image.fromarray(RGB).save("b.avif", quality=95)
    Path("c.HEIC").write_bytes(Path(__file__).with_name("quarters.heic").read_bytes())
    Path("d.cr2").write_bytes(b"raw")
    Path("e.png").symlink_to("gone.png")
    paths = sample_paths([Path()])
    assert [path.name for path in paths] == ["a.jfif", "b.avif", "c.HEIC"]
    assert "not read as samples: d.cr2, e.png." in capsys.readouterr().err
    for path in paths:
        assert numpy.abs(read(path).astype(int) - RGB).mean() < 2


def test_only_the_first_page_is_read_and_a_note_says_so(capsys):
    Image.fromarray(GREY).save("pages.tif", save_all=True, append_images=[Image.fromarray(255 - GREY)])
    assert numpy.array_equal(read("pages.tif"), RGB)
    assert "pages.tif holds 2 frames or pages" in capsys.readouterr().err
