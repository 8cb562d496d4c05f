"""Shapes on an image, for the bundled tasks. Coordinates are pixels from the top left corner."""

import numpy as np

Colour = int | tuple[int, int, int]

PAPER, INK, PLAYER, DANGER, GOAL = (250, 250, 245), (70, 70, 80), (40, 100, 220), (220, 60, 50), (90, 190, 110)


def rectangle(image: np.ndarray, left: float, top: float, width: float, height: float, colour: Colour) -> None:
    left, top, right, bottom = (max(round(edge), 0) for edge in (left, top, left + width, top + height))
    image[top:bottom, left:right] = colour


def disc(image: np.ndarray, x: float, y: float, radius: float, colour: Colour) -> None:
    rows, columns = np.ogrid[: image.shape[0], : image.shape[1]]
    image[(columns - x) ** 2 + (rows - y) ** 2 <= radius**2] = colour
