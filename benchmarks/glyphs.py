"""Letters of several scripts, rendered like MNIST digits: synthetic near-OOD images."""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

FONT_DIRECTORY = Path(matplotlib.get_data_path()) / "fonts/ttf"
CANVAS_SIZE, GLYPH_SIZE, IMAGE_SIZE = 128, 20, 28
# Letters with the shape of a digit, such as O, l, S and Z, are excluded as in-distribution.
SCRIPTS = {
    "Latin letters": ("ACEFHKMNPRUVWXYacdefhkmnpruvwxy", ["DejaVuSans", "STIXGeneralItalic"]),
    "Greek and Cyrillic letters": ("ΓΔΛΞΠΣΦΨΩαελμξπτφψωДЖИЛЦШЩЫЭЮЯ", ["DejaVuSans", "DejaVuSerif"]),
    "Armenian and Georgian letters": ("ԱԲԴԵԹԺԻԽԿՄՊՌՎաբեթխմ" + "დთლოტფღშწჭ", ["DejaVuSans"]),
}


def render_glyphs(script, image_count=2000):
    """Return uint8 images of shape (image_count, 28, 28)."""
    letters, font_names = SCRIPTS[script]
    font_size, rng = CANVAS_SIZE // 2, np.random.default_rng(0)
    fonts = [ImageFont.truetype(FONT_DIRECTORY / f"{name}.ttf", font_size) for name in font_names]
    images = [
        _render_glyph(rng.choice(list(letters)), fonts[index % len(fonts)], rng)
        for index in range(image_count)
    ]
    return np.stack(images)


def _render_glyph(letter, font, rng):
    canvas = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE))
    center, stroke_width = (CANVAS_SIZE // 2, CANVAS_SIZE // 2), int(rng.integers(3))
    ImageDraw.Draw(canvas).text(center, letter, 255, font, anchor="mm", stroke_width=stroke_width)
    rotated = np.asarray(canvas.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR))
    zoom = (1, CANVAS_SIZE / 8, CANVAS_SIZE / 8)
    displacement = ndimage.zoom(3 * rng.normal(size=(2, 8, 8)), zoom, order=1)
    warped = ndimage.map_coordinates(rotated, np.indices(rotated.shape) + displacement, order=1)
    glyph = Image.fromarray(warped)
    glyph = glyph.crop(glyph.getbbox())
    glyph.thumbnail((GLYPH_SIZE, GLYPH_SIZE), Image.Resampling.LANCZOS)
    image = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    image.paste(glyph, ((IMAGE_SIZE - glyph.width) // 2, (IMAGE_SIZE - glyph.height) // 2))
    return np.asarray(image)
