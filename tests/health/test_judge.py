"""What makes a checkpoint unhealthy, and what must not."""

import itertools
import json

import pytest

from tests.health.scanning import INF, NAN, floats, health, safetensors

pytestmark = pytest.mark.quick


@pytest.fixture
def save(tmp_path):
    steps = itertools.count(1)

    def write(tensors=None, **files):
        directory = tmp_path / f"checkpoint-{next(steps)}"
        directory.mkdir()
        (directory / "model.safetensors").write_bytes(safetensors({"head": floats(shape=(9, 9)), **(tensors or {})}))
        for name, data in files.items():
            (directory / name).write_bytes(data)
        return directory

    return write


def logged(*history):
    return {"trainer_state.json": json.dumps({"global_step": 9, "log_history": history}, indent=2).encode()}


@pytest.mark.parametrize(
    "name",
    ["h.0.attn.weight", "score.weight", "mask_decoder.mlp.bias", "blocks.0.W_Q", "state.3.exp_avg_sq", "pos_embed"],
)
def test_weights_that_are_nan_need_no_earlier_save(save, name):
    found = health(save({name: floats(NAN, INF)}))
    assert (found.state, found.why) == ("unhealthy", f"{name} in model.safetensors has 1 NaN and 1 inf among 16 values")


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_any_tensor_that_was_finite_has_to_stay_so(save, value):
    finite, first, second = (save({"tau": floats(last, shape=(3,))}) for last in (1, value, value))
    assert health(first, finite).state == "unhealthy"
    assert health(first).state == health(second, first).state == health(second, save()).state == "healthy"


@pytest.mark.parametrize(
    "name",
    [
        "attn.causal_mask",
        "callbacks.best_model_score",
        "val_acc.value",
        "metrics/mean/vars/0",
        "quant.min_val",
        "fc.grad",
    ],
)
def test_bookkeeping_may_hold_anything(save, name):
    assert health(save({name: floats(NAN, -INF)}), save({name: floats()})).state == "healthy"


def test_a_mask_that_is_called_a_bias(save):
    first, second = (save({"attn.bias": floats(-INF)}) for _ in range(2))
    assert health(first).state == health(second, first).state == "healthy"


def test_a_checkpoint_that_is_mostly_nan_whatever_its_names(save):
    assert health(save({"x": floats(shape=(100,), fill=NAN)})).state == "unhealthy"


def test_the_trainers_last_numbers(save):
    fine = {"step": 1, "loss": 2.0, "grad_norm": 1.0}
    found = health(save(**logged(fine, {"step": 2, "loss": 0.0, "grad_norm": NAN})))
    assert found.why == "grad_norm in trainer_state.json is NaN"
    assert health(save(**logged(fine, {"step": 2, "loss": INF}))).why == "loss in trainer_state.json is infinite"
    assert health(save(**logged({"step": 0, "loss": NAN, "grad_norm": NAN}, fine))).state == "healthy"
    assert health(save(**logged(*[fine] * 9000, {"step": 2, "loss": NAN}))).state == "unhealthy"
    assert health(save(**{"state.json": b'{"loss": NaN, "best_loss": Infinity}'})).why == "loss in state.json is NaN"


def test_an_evaluation_loss_counts_only_if_it_was_finite(save):
    finite, first, second = (save(**logged({"step": 1, "eval_loss": value})) for value in (1.0, NAN, NAN))
    assert [health(first, finite).state, health(second, first).state] == ["unhealthy", "healthy"]


def test_a_loss_in_the_name(tmp_path):
    for name in ("epoch=1-val_loss=0.25.ckpt", "epoch=2-val_loss=nan.ckpt"):
        (tmp_path / name).write_bytes(safetensors({"w": floats()}))
    before, after = sorted(tmp_path.iterdir())
    assert health(after, before).why == "val_loss in epoch=2-val_loss=nan.ckpt is NaN"


@pytest.mark.parametrize(
    ("steps", "state"),
    [([500], "healthy"), (range(1, 17), "healthy"), ([10, 500], "healthy"), ([10, 30, 50], "unhealthy")],
)
def test_a_scaler_may_overflow_but_not_for_ever(save, steps, state):
    history = ({"step": step, "loss": 1.0, "grad_norm": INF} for step in steps)
    assert health(save(**logged(*history), **{"scaler.pt": safetensors({})})).state == state


@pytest.mark.parametrize(
    ("name", "data", "state"),
    [
        ("optimizer.pt", b"PK\x03\x04 and nothing else", "unchecked"),
        ("params.msgpack", b"\x81\xa1w", "unchecked"),
        ("blob", b"\1" * 5000, "unchecked"),
        ("tokenizer.model", b"\1" * 5000, "healthy"),
        ("rng_state.pth", b"\1" * 5000, "healthy"),
        ("DONE", b"", "healthy"),
        ("trainer_state.json", b"{", "healthy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_may_hold_weights_and_cannot_be_read(save, name, data, state):
    assert health(save(**{name: data})).state == state
    assert health(save({"weight": floats(NAN)}, **{name: data})).state == "unhealthy"


def test_nothing_to_scan_is_not_healthy(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(safetensors({}))
    assert health(tmp_path / "model.safetensors").state == "unchecked"


def test_thousands_of_bad_tensors_with_odd_names_give_one_short_line(save):
    why = health(save({f"\x1b[2J\n{'x' * 999}{number}.weight": floats(NAN) for number in range(1500)})).why
    assert why.isprintable() and why.endswith("and 1499 more are not finite")
