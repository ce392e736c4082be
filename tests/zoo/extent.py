"""Simulating a real model takes long, so by default each thing is tried once, and not in every combination."""

import os
from itertools import cycle, product


def pairs(many, few):
    return list(product(many, few) if os.environ.get("DAWN_TEST_EVERY_PAIR") else zip(many, cycle(few)))
