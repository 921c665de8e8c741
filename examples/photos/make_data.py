"""Writes a folder of made-up inspection photos: plates that are sound, scratched or dented."""

import random
from pathlib import Path

from PIL import Image, ImageDraw


def photo(kind: str, chance: random.Random) -> Image.Image:
    side = chance.choice([48, 64, 96])  # the plants have different cameras
    image = Image.new("RGB", (side, side), tuple(chance.randint(150, 200) for _ in range(3)))
    x, y, far = (chance.uniform(0.25, 0.75) * side for _ in range(3))
    if kind == "scratched":
        ImageDraw.Draw(image).line([0, y, side, far], fill="white", width=side // 16)
    elif kind == "dented":
        ImageDraw.Draw(image).circle((x, y), side / 7, fill="dimgray")
    return image


def main(folder: Path) -> None:
    chance = random.Random(0)
    for kind in ("sound", "scratched", "dented"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for number in range(200):
            photo(kind, chance).save(folder / kind / f"{number}.jpg")


if __name__ == "__main__":
    main(Path(__file__).parent / "data")
