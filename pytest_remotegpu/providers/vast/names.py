"""Vast's names for GPU models. Its search has no partial match, so they must be sent exactly."""

from __future__ import annotations

import re

from ...values import gpu_key, gpu_matches, without_memory

# From `vastai` 1.9.1, data/query.py.
_KNOWN = """
    A10, A10g, A16, A30, A40, A100 PCIE, A100 SXM, A100 SXM4, A100X, A800 PCIE, B200, GH200 SXM,
    H100 NVL, H100 PCIE, H100 SXM, H200, H200 NVL, L4, L40, L40S,
    Tesla K20c, Tesla K80, Tesla M40, Tesla P4, Tesla P6, Tesla P40, Tesla P100, Tesla T4,
    Tesla V100, Titan RTX, Titan V, Titan X, Titan Xp, P104-100, P106-100,
    GTX 750 Ti, GTX 1050, GTX 1050 Ti, GTX 1060, GTX 1070, GTX 1070 Ti, GTX 1080, GTX 1080 Ti,
    GTX 1650, GTX 1650 S, GTX 1650 Ti, GTX 1660, GTX 1660 S, GTX 1660 Ti, GTX TITAN X,
    RTX 2060, RTX 2060S, RTX 2070, RTX 2070S, RTX 2080, RTX 2080S, RTX 2080 Ti,
    RTX 3050, RTX 3060, RTX 3060 laptop, RTX 3060 Ti, RTX 3070, RTX 3070 laptop, RTX 3070 Ti,
    RTX 3080, RTX 3080 Ti, RTX 3090, RTX 3090 Ti,
    RTX 4060, RTX 4060 laptop, RTX 4060 Ti, RTX 4070, RTX 4070 laptop, RTX 4070S, RTX 4070S Ti,
    RTX 4070 Ti, RTX 4080, RTX 4080 laptop, RTX 4080S, RTX 4090, RTX 4090D, RTX 4090 Ti,
    RTX 5060, RTX 5060 Ti, RTX 5070, RTX 5070 Ti, RTX 5080, RTX 5090, RTX 5090 Ti,
    Quadro K620, Quadro K2200, Quadro P2000, Quadro P4000, Quadro P5000, Quadro P6000,
    Quadro GP100, Quadro GV100, Q RTX 4000, Q RTX 5000, Q RTX 6000, Q RTX 8000,
    RTX A2000, RTX A4000, RTX A4500, RTX A5000, RTX A6000,
    RTX 2000Ada, RTX 4000Ada, RTX 4500Ada, RTX 5000Ada, RTX 5880Ada, RTX 6000Ada,
    RTX PRO 4000, RTX PRO 4000 Mobile, RTX PRO 4500, RTX PRO 5000,
    RTX PRO 6000, RTX PRO 6000 Max-Q, RTX PRO 6000 S, RTX PRO 6000 WS"""
NAMES = tuple(name.strip() for name in _KNOWN.split(","))


def names_for(wanted: str) -> list[str]:
    """The names to search for. One that is not in the table follows Vast's usual spelling."""
    model = without_memory(wanted)[0]
    if known := [name for name in NAMES if gpu_matches(model, name)]:
        return known
    guess = re.sub(r"^RTX(PRO)?", r"RTX \1 ", gpu_key(model).upper())
    guess = " ".join(re.sub(r"(?<=\d)TI$", " Ti", guess).split())
    if guess[:1].isdigit():
        guess = f"RTX {guess}"
    return sorted({guess, " ".join(model.replace("_", " ").split())})
