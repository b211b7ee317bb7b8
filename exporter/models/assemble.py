"""From loaded modules to the dense model: their inputs, their state, their average and the previous position."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sparsegate.exporter.models.adapter import take_inputs
from sparsegate.exporter.models.carried import carry_state, start_afresh
from sparsegate.exporter.models.cells import write_out_cells
from sparsegate.exporter.models.ensemble import Ensemble
from sparsegate.exporter.models.inputs import Input, inputs_of
from sparsegate.exporter.models.outputs import EXAMPLES, examples_or_noise, standardise
from sparsegate.exporter.models.position import carry_position
from sparsegate.exporter.models.settings import ModelSettings
from sparsegate.exporter.models.state import check_parameters
from sparsegate.parity.data.market import Floats, Samples
from sparsegate.parity.errors import BadInput
from sparsegate.parity.trading.decisions import DecisionSettings, are_probabilities, class_scores, score_of


@dataclass(frozen=True)
class Member:
    model: nn.Module
    state: int  # floats


def live_model(model: nn.Module, settings: ModelSettings, samples: Samples, rule: DecisionSettings) -> nn.Module:
    if settings.ensemble:
        raise BadInput("[model] ensemble names checkpoints, and a live module is taken as it is: average inside it")
    return assemble([member_of(model, settings, samples)], settings, samples, rule)


def member_of(model: nn.Module, settings: ModelSettings, samples: Samples | None) -> Member:
    """In place. `samples` are the market's own rows, with no state."""
    shape, inputs = samples.shape if samples else settings.input_shape, tuple[Input, ...]()
    examples = examples_or_noise(samples.spread(EXAMPLES) if samples else None, shape)
    if settings.inputs and samples:
        inputs = inputs_of(settings, samples.market.feature_names, samples.window)
        check_parameters(model, [own.name for own in inputs])
        take_inputs(model, inputs)
    if settings.takes_position:
        examples = _widened(examples, 1)
    if settings.state is not None:
        start_afresh(model, settings)
    standardise(model, tuple(examples.shape[1:]), settings.output, examples.numpy())
    if settings.state is None:
        return Member(model, 0)
    state = carry_state(model, settings, examples)
    with torch.no_grad():
        first = _widened(examples.flatten(1), state)
        second = torch.cat([examples.flatten(1).roll(1, 0), model(first)[:, -state:]], 1)
        expected = model(second)
        if torch.equal(expected, model(first.roll(1, 0))):
            raise BadInput(f"{type(model).__name__} does not depend on what [model] state hands back to it")
        write_out_cells(model, second)
        torch.testing.assert_close(model(second), expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max()))
    return Member(standardise(model, tuple(second.shape[1:]), examples=second.numpy()), state)


def assemble(
    members: list[Member], settings: ModelSettings, samples: Samples | None, rule: DecisionSettings | None
) -> nn.Module:
    models, states = [member.model for member in members], [member.state for member in members]
    model = Ensemble(models, states, settings.average == "probabilities").eval() if len(models) > 1 else models[0]

    @torch.no_grad()
    def first_outputs(of: nn.Module, state: int) -> Floats:
        rows = examples_or_noise(samples.spread(EXAMPLES) if samples else None, settings.input_shape)
        answer: Floats = of(_widened(rows.flatten(1) if state else rows, settings.takes_position + state)).numpy()
        return answer[:, : -state or None]

    if settings.average == "probabilities":
        outputs = first_outputs(models[0], states[0])
        if outputs.shape[1] > 1 and are_probabilities(outputs):
            raise BadInput(
                '[model] average = "probabilities" takes the softmax of logits, and the outputs of '
                f'{type(models[0]).__name__} sum to 1 already. Set it to "outputs"'
            )
    if settings.takes_position:
        assert samples
        assert rule
        (score_of if rule.positions is None else class_scores)(first_outputs(model, sum(states)), rule)
        carry_position(model, rule, samples.shape[0], sum(states))
    vars(model)["sparsegate_state"] = sum(states) + settings.takes_position
    return model


def state_width(model: nn.Module) -> int:
    """The floats that end both a sample and its outputs."""
    return int(vars(model).get("sparsegate_state", 0))


def _widened(rows: Tensor, zeros: int) -> Tensor:
    return nn.functional.pad(rows, (0, zeros))
