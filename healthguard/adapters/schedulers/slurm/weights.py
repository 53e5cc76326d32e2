"""Works out the Weight of a node that is avoided, and the Weight to give it back. No I/O."""

from healthguard.adapters.schedulers.slurm.nodes import SlurmNode
from healthguard.adapters.schedulers.slurm.notes import NodeNote

AVOID_WEIGHT = 1_000_000_000
"""It is added to a node's Weight, so avoided nodes keep their order. It is above the weights that sites use."""
MAX_WEIGHT = 0xFFFFFFF0
"""Earlier releases raised a Weight again when they could not read their note, up to this value."""
_USUAL_WEIGHTS = range(1, 10_000_000)


def raised(prior: int) -> int:
    """A Weight that is already that high stays as it is. So a Weight cannot climb, whatever happens to our note."""
    return prior + AVOID_WEIGHT if prior < AVOID_WEIGHT else prior


def looks_raised(weight: int) -> bool:
    """Whether it is a usual Weight to which we have added, once or more."""
    return weight > AVOID_WEIGHT and weight % AVOID_WEIGHT in _USUAL_WEIGHTS


def prior_weight(node: SlurmNode, note: NodeNote | None, avoiding: bool) -> int:
    """The Weight that the node has without us.

    If no record of our change is left, the Weight itself tells. That is trusted only if something else also shows that
    we have raised it: the node is to be avoided, or it has a note of ours that cannot be read.
    """
    if note and note.weight and note.weight.ours == node.weight:
        prior, suspect = note.weight.prior, True
    elif node.prior_weight is not None:
        prior, suspect = node.prior_weight, True
    else:
        prior, suspect = node.weight, note.mark is None if note else avoiding
    return prior % AVOID_WEIGHT if suspect and looks_raised(prior) else prior
