"""Stands in for nvcc: turns a small CUDA program into C, in which a launch is a loop over threads.

Its arguments are its version, its fault, and then nvcc's own.
"""

import os
import re
import subprocess
import sys

RUNTIME = """
#include <stdlib.h>
#include <string.h>
#define __global__
#define cudaMalloc(pointer, size) (*(pointer) = calloc(1, size))
#define cudaMemcpy(to, from, size, direction) memcpy(to, from, size)
#define cudaGetErrorString(code) ((code) ? "no kernel image is available" : "no error")
#define cudaGetLastError() (!RUNS)
static struct { int x; } threadIdx;
"""
version, fault, *arguments = sys.argv[1:]
if arguments == ["--version"]:
    print(f"Cuda compilation tools, release {version}, V{version}.86")
    sys.exit()
if fault == "no libisl":
    sys.exit("cc1plus: error while loading shared libraries: libisl.so.23")
architecture, _, program, source = arguments
runs = architecture == "-arch=sm_" + os.environ["SIMULATED_CAPABILITY"].replace(".", "")
with open(source) as file:
    loop = r"for (threadIdx.x = 0; RUNS && threadIdx.x < \2; threadIdx.x++) \1"
    text = RUNTIME + re.sub(r"(\w+)<<<1, (\d+)>>>", loop, file.read())
command = ["cc", f"-DRUNS={int(runs and fault != 'no kernel')}", "-xc", "-", "-o", program]
sys.exit(subprocess.run(command, input=text.encode()).returncode)
