import numpy as np
from numpy.typing import NDArray

cuda_architectures: tuple[str, ...]

def force(
    portable: bool | None = None,
    geforce: bool | None = None,
    slabs: int = 0,
    tickets: int = -1,
    band: int = -1,
    window: int = 0,
    decoder: int = -1,
    fp8_wgrad: int = -1,
    torch_products: int = -1,
) -> None: ...
def portable_is_forced() -> bool: ...
def check_block_grid(block_size: int, height: int, width: int, blocks: int) -> None: ...
def order_blocks(mask: NDArray[np.bool_], block_size: int, z_order: bool) -> NDArray[np.int64]: ...
def plan_blocks(coords: NDArray[np.int64], block_size: int, height: int, width: int) -> NDArray[np.int32]: ...
