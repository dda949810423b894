"""Long sweeps run as a seeded sample. SWEEP is another seed, or "all" for everything."""

import os
import random

SWEEP = os.environ.get("SWEEP") or "0"


def sample(items, count, salt=""):
    """The items keep their order. Sweeps with different salts draw different samples of the same items."""
    items = list(items)
    if SWEEP == "all" or len(items) <= count:
        return items
    return [items[index] for index in sorted(random.Random(SWEEP + salt).sample(range(len(items)), count))]
