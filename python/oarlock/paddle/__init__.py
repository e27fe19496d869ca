"""oarlock under PaddlePaddle's eager mode, for CPU tensors.

import oarlock.paddle

oarlock.paddle.init_parallel_env()  # in place of paddle.distributed.init_parallel_env()
"""

from oarlock.paddle._join import init_parallel_env

__all__ = ["init_parallel_env"]
