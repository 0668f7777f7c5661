"""The image example, with published weights."""

import subprocess
import sys

import pytest

from benchmarks import ROOT

pytestmark = pytest.mark.online


def draw_clock(path):
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (480, 400), "tan")
    pen = ImageDraw.Draw(picture)
    pen.circle((240, 200), 170, "white", "black", 12)
    for hour in range(1, 13):
        place = -135j * 1j ** (hour / 3)
        pen.text((240 + place.real, 200 + place.imag), str(hour), "black", anchor="mm", font_size=36)
    pen.line([(170, 155), (240, 200), (340, 140)], "black", 8)
    picture.save(path)


def draw_flagpole(path):
    from PIL import Image, ImageDraw

    picture = Image.new("RGBA", (400, 480), "skyblue")
    pen = ImageDraw.Draw(picture)
    pen.line([(150, 80), (150, 480)], "white", 8)
    pen.circle((150, 74), 9, "gold")
    for stripe, colour in enumerate(["red", "white", "navy"]):
        for x in range(155, 320):
            top = 90 + 34 * stripe + 8 * (1j ** (x / 20)).real
            pen.line([(x, top), (x, top + 34)], colour)
    picture.save(path)


@pytest.mark.parametrize("name", ["real/resnet-50", "real/vit-base-patch16-224"])
def test_classifier_names_what_is_drawn(store, tmp_path, name):
    clock, flagpole = tmp_path / "first.jpg", tmp_path / "second.png"
    draw_clock(clock)
    draw_flagpole(flagpole)
    command = [sys.executable, ROOT / "examples/classify.py", store.export(name), clock, flagpole]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert "clock" in lines[1]
    assert "flagpole" in lines[5]
