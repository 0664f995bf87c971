"""What the providers' tests share."""

import argparse

from pytest_remotegpu.options import destination
from pytest_remotegpu.settings import load_settings


def settings_with(**options):
    return load_settings(
        argparse.Namespace(**{destination(k): v for k, v in options.items()}), {}, None
    )
