"""Draw a mask picture in the terminal, two pixels to a character."""

import sys

import numpy as np
from PIL import Image

COLUMNS = 64


def main(path: str) -> None:
    if sys.stdout.isatty():
        picture = Image.open(path).convert("RGB")
        rows = max(round(COLUMNS * picture.height / picture.width / 2), 1)
        pixels = np.asarray(picture.resize((COLUMNS, 2 * rows), Image.Resampling.BOX))
        for line in np.concatenate([pixels[0::2], pixels[1::2]], axis=2):
            cells = ("\033[38;2;{};{};{};48;2;{};{};{}m▀".format(*pair) for pair in line)
            print(*cells, "\033[0m", sep="")
    print(f"The mask, with hidden patches dimmed: {path}")


if __name__ == "__main__":
    main(sys.argv[1])
