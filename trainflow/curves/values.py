"""The steps, numbers and names that trainers write."""

import math
import re
from functools import lru_cache

Row = tuple[int, float, dict[str, float]]
"""A step, its loss and its other values, as they were written. It is a point once it has a time."""

NOT_FINITE = r"[-+]?\b(?i:nan|inf(?:inity)?)\b"
NUMBER = rf"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|{NOT_FINITE}"
STEPS_END = 2**63

_THOUSANDS = re.compile(r"\d{1,3}(,\d{3})+(\.\d*)?")
_SHORT_NAMES = {
    "learning_rate": "lr",
    "gradient_norm": "grad_norm",
    "global_batch_size": "batch_size",
    "elapsed_time_per_iteration_ms": "step_ms",
    "throughput_per_gpu_tflop_s_gpu": "tflops",
    "throughput_tps": "tps",
    "number_of_skipped_iterations": "skipped",
    "number_of_nan_iterations": "nan_steps",
}


def as_number(value: object) -> float | None:
    """None for what is no number. Text may have commas between its thousands, and punctuation after it."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    try:
        return float(value)
    except OverflowError:
        return None
    except ValueError:
        text = str(value).strip().rstrip(".,;%")
    try:
        return float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    except ValueError:
        return None


def as_step(value: object) -> int | None:
    """None for what is no whole number, or does not fit 63 bits."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 20:
        value = int(value)
    if type(value) is not int:
        number = as_number(value)
        if number is None or not number.is_integer():
            return None
        value = int(number)
    return value if 0 <= value < STEPS_END else None


@lru_cache(maxsize=1024)
def short_name(name: str) -> str:
    """One name for what trainers call `train/learning_rate`, `learning-rate` or `LR`."""
    plain = re.sub(r"\W+", "_", name.lower()).strip("_")
    plain = plain.removeprefix("train_") if name.lower().startswith(("train/", "train.")) else plain
    return _SHORT_NAMES.get(plain, plain)[:60]


def unfiltered(loss: float, others: dict[str, float]) -> float:
    """Hugging Face's `logging_nan_inf_filter` logs a NaN loss as 0, and leaves the gradient's norm as it is."""
    if loss == 0 and not math.isfinite(others.get("grad_norm", 0)):
        return math.nan
    return loss
