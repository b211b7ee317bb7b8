"""The controls' scores, turned into intervals and plain words. Held-out loss decides every answer."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from sparsegate.exporter.sweep.intervals import SeedInterval
from sparsegate.exporter.sweep.results import Answer, PairedDifference

SPARSE = "Is the signal sparse?"
TRANSFER = "Do tickets transfer between regimes?"
REGULARISES = "Does sparsity regularise?"
GUESS = "constant guess"  # an arm that sees no feature. Networks that do not beat it say nothing about the signal


class Score(BaseModel):
    training_loss: float
    loss: float  # held out, as is the accuracy
    accuracy: float | None


Arms = Mapping[str, Score]  # the networks that one seed trained, by name


def is_signal_sparse(seeds: Sequence[Arms], left: float) -> Answer:
    chance, dense = _compare(seeds, "ticket", "random mask"), _compare(seeds, "ticket", "dense")
    against_chance = {
        -1: "beats a random mask of the same sparsity",
        0: "cannot be told from a random mask of the same sparsity",
        1: "does worse than a random mask of the same sparsity",
    }[chance.loss.sign]
    against_dense = {
        -1: "It beats the dense network",
        0: "It cannot be told from the dense network",
        1: "It does worse than the dense network",
    }[dense.loss.sign]
    learned = _learned(seeds, ("ticket", "random mask", "dense"), GUESS)
    if not learned:
        verdict = f"Inconclusive: no network is shown to beat a {GUESS}"
    elif chance.loss.sign == 0:
        verdict = "Null result"
    elif chance.loss.sign > 0:
        verdict = "No"
    else:
        verdict = "Only in part" if dense.loss.sign > 0 else "Yes"
    words = f"{verdict}. With {left:.1%} of the weights left, the ticket {against_chance}. {against_dense}."
    return Answer(question=SPARSE, answer=words, comparisons=[chance, dense, _compare(seeds, "ticket", GUESS)])


def do_tickets_transfer(seeds: Sequence[Arms], regimes: tuple[str, str]) -> Answer:
    sentences, comparisons = [], []
    for source, target in (regimes, regimes[::-1]):
        foreign, native, random = (f"{arm} in {target}" for arm in (f"{source} ticket", f"{target} ticket", "random"))
        cost, gain, worth = (
            _compare(seeds, *pair) for pair in ((foreign, native), (foreign, random), (native, random))
        )
        guess = f"{GUESS} in {target}"
        comparisons += [cost, gain, worth, _compare(seeds, native, guess)]
        if _learned(seeds, (foreign, native, random), guess):
            words = _transfer(cost.loss.sign, gain.loss.sign, worth.loss.sign)
        else:
            words = f"inconclusive. No network is shown to beat a {GUESS} there"
        sentences.append(f"From {source} to {target}: {words}.")
    return Answer(question=TRANSFER, answer=" ".join(sentences), comparisons=comparisons)


def _transfer(cost: int, gain: int, worth: int) -> str:
    """Matching the ticket found there is no evidence of transfer unless a random mask fails to."""
    if gain < 0 and worth >= 0:
        return "inconclusive. The ticket beats a random mask, but one found there does not, and so is no yardstick"
    if gain < 0 and cost > 0:
        return "in part. The ticket beats a random mask, and does worse than one found there"
    if gain < 0:
        return f"yes. The ticket beats a random mask, and {'beats' if cost else 'cannot be told from'} one found there"
    if worth >= 0:
        return "null result. Not even a ticket found there beats a random mask, so there is no advantage to carry over"
    if cost > 0:
        return "no. The ticket does worse than one found there, and does not beat a random mask"
    return "null result. The ticket is shown neither to beat a random mask nor to do worse than one found there"


def does_sparsity_regularise(seeds: Sequence[Arms]) -> Answer:
    pruned, dense = ([arms[name].loss - arms[name].training_loss for arms in seeds] for name in ("ticket", "dense"))
    change, held_out = SeedInterval.paired(pruned, dense), _compare(seeds, "ticket", "dense")
    gap = "gap between training and held-out loss"
    if not _learned(seeds, ("ticket", "dense"), GUESS):
        words = f"Inconclusive. Neither the ticket nor the dense network is shown to beat a {GUESS}."
    elif change.sign == 0:
        words = f"Null result. The ticket's {gap} cannot be told from the dense network's."
    elif change.sign > 0:
        words = f"No. The ticket's {gap} is wider than the dense network's."
    elif held_out.loss.sign < 0:
        words = f"Yes. The ticket's {gap} is narrower than the dense network's, and its held-out loss is lower."
    else:
        words = f"Not usefully. The ticket's {gap} is narrower, but its held-out loss is not shown to be lower."
    comparisons = [
        PairedDifference(name="dense: held-out − training", loss=SeedInterval.of(dense)),
        PairedDifference(name="ticket: held-out − training", loss=SeedInterval.of(pruned)),
        PairedDifference(name="ticket's gap − dense gap", loss=change),
    ]
    return Answer(question=REGULARISES, answer=words, comparisons=comparisons)


def not_measured(question: str, reason: str) -> Answer:
    return Answer(question=question, answer=f"Not measured: {reason}.")


def _learned(seeds: Sequence[Arms], networks: Sequence[str], guess: str) -> bool:
    return any(_compare(seeds, network, guess).loss.sign < 0 for network in networks)


def _compare(seeds: Sequence[Arms], first: str, second: str) -> PairedDifference:
    ours, theirs = ([arms[name] for arms in seeds] for name in (first, second))
    hits = [[score.accuracy for score in scores if score.accuracy is not None] for scores in (ours, theirs)]
    return PairedDifference(
        name=f"{first} − {second}",
        loss=SeedInterval.paired([score.loss for score in ours], [score.loss for score in theirs]),
        accuracy=SeedInterval.paired(*hits) if hits[0] else None,
    )
