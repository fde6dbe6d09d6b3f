"""A sequence of image files that are decoded on access."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from simcse_st.errors import SimCSEError, summarize_error


class ImageFiles(Sequence[Image.Image]):
    """The RGB images at `paths`, rotated as their EXIF data specifies. Slicing decodes nothing."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, key: Any) -> Any:
        return ImageFiles(self.paths[key]) if isinstance(key, slice) else _load_image(self.paths[key])


def _load_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise SimCSEError(f"cannot read the image {path}: {summarize_error(error)}") from error
