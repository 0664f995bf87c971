"""What runs on the machine: Python 3.9+, the standard library and the project's pytest only.

The folders go by the process that the code runs in:

    boot/     the container's start command: the watchdog, and the HTTP gateway
    daemon/   one process in the image's Python, which never loads CUDA or the project
    setup/    the daemon's first job: source, install, build and the GPU check
    runner/   the fork server and the test processes, in the project's Python

The controller sends these modules, with `protocol/` and `scheduling/`, as source under another
package name. So they import each other relatively, and nothing else of this distribution. The logs
link has little room, so `packing/` leaves out whatever stands under an `if job[...]` that is false
for the run, and with it any module that is imported there.
"""
