"""What a tensor's name says of whether it has to be finite."""

import re
from typing import Final, Literal

from ckptsync.detect.names import stem_words

Role = Literal["weights", "loss", "grad_norm", "other", "bookkeeping"]
"""`loss` must be finite, and so must `grad_norm` if there is no gradient scaler. `weights` must not be NaN. Those and
`other` must stay finite if they were. `bookkeeping` may hold anything."""


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_WORD: Final = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PARAMETER: Final = re.compile(r"(?:\A|[./])(?:weight|bias|kernel)(?:_(?:[gv]|orig|[ih]h_l\d+\w*))?\Z")
_LAST_PART: Final = re.compile(r"[^./]*(?:[./]\d+)*\Z")
_WEIGHTS: Final = _set("w weight weights bias biases kernel param params embed embedding embeddings gamma beta lora")
_OPTIMIZER: Final = re.compile(r"exp_avg|momentum|square_avg|fp32_(?:flat_)?groups|running_(?:mean|var)")
_MODEL: Final = _set("model module net network params weights layer layers blocks encoder decoder ema dict optimizer")
_BOOKKEEPING: Final = _set(
    "mask masks best worst min max amax kth score scores metric metrics meter meters callbacks loops loss losses "
    "acc accuracy auc auroc iou miou precision recall confusion confmat preds val valid validation eval test "
    "scaler grad grads gradient gradients observer stats history cache queue replay scheduler schedulers args hparams "
    "hyper config"
)
_TRAINING: Final = _set("loss train training last current")
_VALIDATION: Final = _set("val valid validation eval test")
_NOT_MEASURED: Final = _set("best worst min max clip scale scaler args hparams hyper config callbacks loops history")


def _words(name: str) -> frozenset[str]:
    return frozenset(map(str.lower, _WORD.findall(name)))


def _last_words(name: str) -> frozenset[str]:
    """Without the indexes that end it."""
    return _words(found[0]) if (found := _LAST_PART.search(name)) else frozenset()


def role_of_number(name: str) -> Role | None:
    """None unless it is one of the trainer's measures of how training is going."""
    if "loss" not in name.lower() and "norm" not in name.lower():
        return None
    said, last = _words(name), _last_words(name)
    # An index shows a list of past values.
    if said & _NOT_MEASURED or any(part.isdigit() for part in name.split(".")):
        return None
    if "norm" in last and last & {"grad", "gradient"}:
        return "grad_norm"
    if "loss" in last and last <= _TRAINING | _VALIDATION:
        # It is NaN for a whole run if no label of some batch counts, and starts at inf in many a script.
        return "other" if said & _VALIDATION else "loss"
    return None


def role_of(file: str, name: str, shape: tuple[int, ...]) -> Role:
    """`file` is a name with no directory."""
    is_scalar = all(length == 1 for length in shape)
    if is_scalar and (role := role_of_number(name)):
        return role
    # Whatever its module is called: `mask_decoder`, `score`.
    if not is_scalar and _PARAMETER.search(name):
        return "weights"
    said = _words(name)
    if _OPTIMIZER.search(name):
        return "weights"
    if said & _BOOKKEEPING:
        return "bookkeeping"
    is_matrix_of_a_model = len(shape) > 1 and (said | stem_words(file)) & _MODEL
    return "weights" if not is_scalar and (is_matrix_of_a_model or _last_words(name) & _WEIGHTS) else "other"
