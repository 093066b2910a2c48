"""The names under which scores are stored and reported."""

ERROR = "error"  # the metric that every task has, and that the theory predicts


def quantity_of(metric: str) -> str:
    """A quantity is the name of a score: in the records, in results.csv and in TensorBoard."""
    return f"test_{metric}"


def without_block(quantity: str, block: int) -> str:
    """The name of a score on all test rows but one block of them."""
    return f"{quantity}/{block}"


def without_repeats(quantity: str) -> str:
    """The name of a score on those rows of a given test part that repeat no training sample."""
    return f"{quantity}_without_repeats"


def on_clean(quantity: str) -> str:
    """The name of a score on clean test inputs, at a point whose own are corrupted."""
    return f"clean_{quantity}"


TRAIN_ERROR = "train_error"
TEST_ERROR = quantity_of(ERROR)
PREDICTED = (TEST_ERROR, TRAIN_ERROR)  # what the theory speaks of, and every measurement has
# Two parts of the squared test error. The third is the noise of the labels.
BIAS, VARIANCE = "bias", "variance"
# Where the features train: the step at which that stopped, and the two curves on the validation part.
LAST_STEP, VALIDATION_LOSS, VALIDATION_SCORE = "last_step", "validation_loss", "validation_score"
TRAINING_CURVES = (TRAIN_ERROR, VALIDATION_LOSS, VALIDATION_SCORE)
CONSTANT = "constant"  # the baseline that any useful model beats
BASELINE_NAMES = (CONSTANT, "linear", "boosting", "logistic", "discriminant")
PROBE_BASELINES = BASELINE_NAMES[3:]  # which take the place of boosting on embeddings
