"""Says in words why a GPU's forecast is above that of the others."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gpuvigil.models.forecast.inputs import INPUTS
from gpuvigil.models.forecast.logistic import Logistic
from gpuvigil.models.forecast.predictor import Outlook

# What raises the odds by less than half is not worth a sentence.
LEAST_EFFECT = math.log(1.5)
MAX_REASONS = 3

_WORDS = [each.words for each in INPUTS.values()]
# Row j sums the inputs that share the words of input j, and is empty unless j is the first of them.
_SHARED = np.array([[_WORDS.index(other) == place for other in _WORDS] for place in range(len(_WORDS))], float)


def percent(share: float) -> str:
    return "over 99 %" if share > 0.99 else f"{100 * share:.2g} %" if share >= 1e-4 else "under 0.01 %"


def reasons_for(rows: Sequence[int], outlook: Outlook, model: Logistic) -> dict[int, list[str]]:
    """Returns the reasons by row, the strongest first. A GPU with none is left out."""
    cases = outlook.cases.pick(np.array(rows, np.intp))
    effects = model.effects(outlook.cases)
    usual = effects.mean(0)
    # A GPU that lacks a symptom is not given it as a reason, even where that symptom has proved a good sign.
    usual[: len(INPUTS)] = np.maximum(usual[: len(INPUTS)], 0)
    effects = effects[rows] - usual
    effects[:, : len(INPUTS)] = effects[:, : len(INPUTS)] @ _SHARED.T
    effects[:, list(INPUTS).index("faulty_s")] += np.log(model.hazard_ratios(cases))

    strongest = np.argsort(-effects, -1, kind="stable")[:, :MAX_REASONS]
    reasons = defaultdict(list)
    for place, rank in np.argwhere(np.take_along_axis(effects, strongest, -1) >= LEAST_EFFECT).tolist():
        row, column = rows[place], strongest[place, rank]
        if column < len(INPUTS):
            reasons[row].append(_WORDS[column]({name: float(each[row]) for name, each in outlook.values.items()}))
        elif trait := cases.traits.names[cases.traits.ids[place, column - len(INPUTS)]]:
            name, _, value = trait.partition("=")
            reasons[row].append(f"GPUs whose {name} is {value} fail more often here")
    return reasons
