"""Comparing what two runs of `workload.py` printed."""

import json


def assert_same_steps(seeds, expected, actual):
    """Names the first step that differs for each seed."""
    differences = []
    for seed, *traces in zip(seeds, map(json.loads, expected), map(json.loads, actual), strict=True):
        differences += [
            f"seed {seed}, step {number}: {step} gave {got}, not {wanted}"
            for number, ((step, wanted), (_, got)) in enumerate(zip(*traces, strict=True))
            if got != wanted
        ][:1]
    assert not differences, "\n".join(differences)
