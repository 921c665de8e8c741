"""Three pieces of hand-written code, each against the library call that could replace it.

python benchmarks/plumbing.py DATA, where DATA holds MNIST/raw. Each figure has its own process.
"""

import resource
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path


def idx(library: bool) -> str:
    """torch is imported before the clock starts, since every run needs it."""
    from fedthorn.core.data.named import _idx_values

    file = Path(sys.argv[1], "MNIST", "raw", "train-images-idx3-ubyte.gz")
    started = time.process_time()
    if library:
        from torchvision.datasets.mnist import read_image_file
        from torchvision.datasets.utils import extract_archive

        with tempfile.TemporaryDirectory() as folder:
            extract_archive(file, folder)
            read_image_file(str(Path(folder, file.stem)))
    else:
        _idx_values(file)
    return f"{time.process_time() - started:.2f} s"


def resize(library: bool) -> str:
    """An image of 100 megapixels with transparency, and the memory needed beside it."""
    from PIL import Image

    from fedthorn.core.data.decoding import Decoder, _opaque
    from fedthorn.core.data.schema import Resizing

    image = Image.new("RGBA", (10_000, 10_000), (9, 99, 199, 128))
    before, started = _peak_gb(), time.process_time()
    if library:
        _opaque(image).convert("RGB").resize((64, 64), Image.Resampling.BILINEAR)
    else:
        Decoder([3, 64, 64], Resizing())._resized(image, "RGB")
    return f"{time.process_time() - started:.2f} s and {_peak_gb() - before:.2f} GB"


def reframe(library: bool) -> str:
    """A batch of CIFAR's size as purifying takes it: half of it is moved."""
    import torch
    from torch.nn.functional import affine_grid, grid_sample

    from fedthorn.server.purify.reframing import reframed

    def by_torch(images: torch.Tensor) -> torch.Tensor:
        kept, moved = images.chunk(2)
        maps = torch.eye(2, 3) + 0.05 * torch.rand(len(moved), 2, 3)
        grid = affine_grid(maps, list(moved.shape), align_corners=False)
        return torch.cat([kept, grid_sample(moved, grid, "nearest", "border", False)])

    torch.set_num_threads(1)
    images, move = torch.rand(128, 3, 32, 32), by_torch if library else reframed
    return f"{min(timeit.repeat(lambda: move(images), number=1, repeat=300)) * 1000:.2f} ms"


def _peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


CASES = {case.__name__: case for case in (idx, resize, reframe)}

if __name__ == "__main__":
    if len(sys.argv) > 2:
        name, way = sys.argv[2:]
        print(f"{name}, {way}: {CASES[name](way == 'library')}")
    else:
        for name in CASES:
            for way in ("ours", "library"):
                subprocess.run([sys.executable, __file__, sys.argv[1], name, way], check=True)
