"""The libraries of the CUDA toolkit that a slim image leaves out, and how a build misses one."""

import re

NAMES = "cublas|cusparse|cusolver|curand|cufft|cudnn|nvjpeg"
# In the words of a compiler, a linker and CMake. CMake puts the target on a line of its own.
ONE_IS_MISSING = re.compile(
    rf"({NAMES})\w*\.h: No such file|cannot find -l({NAMES})|CUDA::({NAMES})\w*\W+but the target",
    re.IGNORECASE,
)
REMEDY = (
    "A build needs a CUDA library that the machine lacks. Set `image` to one with the whole "
    "toolkit; docs/images.md names the defaults that have it."
)
