"""Recorded inputs and outputs, replayed at load to catch a host or compiler that computes differently."""

from pathlib import Path

import numpy as np

from sparsegate.engines.engine import Engine, Floats, rows_of
from sparsegate.engines.tiers import answering_tier

INPUTS = "inputs"
SINGLE = "batch 1"
TOLERANCE = 1e-4  # of the outputs' spread: above float32 rounding, and below one INT8 step
STREAMED_WINDOWS = 2
SCALED_SAMPLES, STEP, MOST_STEPS = 8, np.float32(1.25), 400
LARGE_ROWS, LARGE_WINDOWS = 4096, 256


def replay(engine: Engine, inputs: Floats, large: bool) -> dict[str, Floats]:
    """The outputs of each way to call the engine. Only a `large` batch is sure to be shared between threads."""
    options = engine.options
    stream, streamed = engine.stream(), []
    windows = rows_of(inputs[:STREAMED_WINDOWS], options)
    for rows in [inputs[:, : engine.stream_features]] if options.state else windows:
        stream.reset()
        streamed.append(np.array([stream.push(np.ascontiguousarray(row)) for row in rows][-1]).reshape(-1))
    ways = {
        SINGLE: np.concatenate([engine(sample[None]) for sample in inputs]),
        "batched": engine(inputs),
        "stream": np.stack(streamed),
    }
    if large:
        rows = LARGE_ROWS if options.window == 1 else LARGE_WINDOWS
        ways["large batch"] = engine(np.resize(inputs, (rows, *inputs.shape[1:])))
    for tier, samples in _reaching_each_tier(engine, inputs).items():
        ways[_way_of(tier)] = np.concatenate([engine(sample[None]) for sample in samples] + [engine(samples)])
    return ways


def _reaching_each_tier(engine: Engine, inputs: Floats) -> dict[str, Floats]:
    """For each tier after the first, a few recorded samples, scaled up step by step until it answers them.

    Stored records depend on these very samples, so the steps are part of the release format.
    """
    found: dict[str, Floats] = {}
    samples, steps = inputs[:SCALED_SAMPLES], np.full_like(inputs[:1], STEP)
    if engine.tiers and (proven := engine.tiers[0].proven_range):  # a category must stay one
        rows_of(steps, engine.options)[..., np.equal(proven.inverse_scale, 0)] = 1
    for _ in range(MOST_STEPS):
        if len(engine.tiers) < 2 or engine.tiers[-1].name in found or not np.isfinite(samples).all():
            break
        places = answering_tier(engine.tiers, rows_of(samples, engine.options))
        for place in np.unique(places[places > 0]):
            found.setdefault(engine.tiers[place].name, samples[places == place])
        with np.errstate(over="ignore"):
            samples = samples * steps
    return found


def save(path: Path, inputs: Floats, outputs: dict[str, dict[str, Floats]]) -> None:
    """`outputs` holds each target's replay."""
    arrays = {f"{target}:{way}": values for target, ways in outputs.items() for way, values in ways.items()}
    np.savez(path, allow_pickle=False, **{INPUTS: inputs}, **arrays)


def check(engine: Engine, path: Path) -> str | None:
    """How the engine differs from its record, or None."""
    with np.load(path) as recorded:
        inputs = recorded[INPUTS]
        tiers = [tier for tier in engine.tiers if not tier.near_ties]
        handed_over = answering_tier(tiers, rows_of(inputs, engine.options)) > 0
        # Outputs beyond the proven range can be so large that their spread would hide errors on usual samples.
        usual = recorded[f"{engine.target}:{SINGLE}"][~handed_over | handed_over.all()].std()
        later_tiers = {_way_of(tier.name) for tier in engine.tiers[1:]}
        for way, outputs in replay(engine, inputs, large=engine.options.threads > 1).items():
            expected = recorded[f"{engine.target}:{way}"]
            far_out = np.resize(handed_over | (way in later_tiers), (len(expected), 1))
            spread = np.maximum(usual, far_out * abs(expected).max(1, keepdims=True))
            if found := difference(outputs, expected, spread):
                return f"{found} ({way})"
    return None


def _way_of(tier: str) -> str:
    return f"{tier} tier"


def difference(outputs: Floats, expected: Floats, spread: Floats | None = None) -> str | None:
    allowed = TOLERANCE * (expected.std() if spread is None else spread) + 4 * np.spacing(np.abs(expected))
    error = np.abs(outputs - expected)
    wrong = ~(error <= allowed).all(1) | (outputs.argmax(1) != expected.argmax(1))
    if not wrong.any():
        return None
    return f"{wrong.sum()} of {len(wrong)} recorded inputs give other outputs, by up to {error.max():.3g}"
