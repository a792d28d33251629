"""Which kernels a device runs, and the sizes that they cut their work into. The kernels and the planner share these."""

from typing import NamedTuple

ALIGNED_BYTES = 16  # grouped products want rows that are a multiple of this
CHUNK_ROWS = {"cpu": 512, "cuda": 2048}  # of logits, which exist a chunk at a time
SMALL_EXPERT = 2**19  # weights that lead into the activation; on a CPU, a stack of such experts is one kernel
LARGEST_SHARED = 2**26  # bytes of a message between CPUs; a second copy of a larger one would cost too much memory
TILE = 1024  # positions along the side of a tile of attention that needs a mask


class Abilities(NamedTuple):
    cpu: bool
    bf16: bool  # fast products in it; on a GPU also flash attention, which came with the same generation
    grouped: bool  # all experts as one product

    def has_flash(self, width: int, element: int, masked: bool) -> bool:
        return self.cpu or (self.bf16 and not masked and element == 2 and width % 8 == 0 and width <= 256)
