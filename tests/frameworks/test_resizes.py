"""At other sizes, a training takes the same steps on the same samples, and its weights differ only by rounding."""

import pytest

from tests.frameworks.rounds import (
    Training,
    assert_same,
    assert_same_within_rounding,
    result_of,
    samples_by_step,
)

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

# A rank's evaluation is padded to the same length as the others', so six samples suit every size here.
STEADY = {"is_random": False}
BY_THREE = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 1}
ONE_BY_ONE = {"loader": {"batch_size": 3}, "val_check_interval": 1.0, "patience": 1000}
NO_SAVES = {"save_strategy": "no", "load_best_model_at_end": False}
TOKENS = {"model": "llama", "optim": "sgd", **NO_SAVES, **BY_THREE}

# Each has the sizes, the training's options, and how far the weights may differ.
CASES = {
    "transformers": ((2, 3, 1), BY_THREE, 1e-9),
    "transformers from one rank": ((1, 2, 3), {**BY_THREE, "samples": 17}, 1e-9),
    "transformers on a stream": ((2, 3, 1), {**BY_THREE, "data": "stream", "max_steps": 8}, 1e-9),
    "transformers with a loss by token": ((2, 3, 1), {**TOKENS, "average_tokens_across_devices": True}, 1e-6),
    "transformers with DistributedConfig": ((2, 3, 2), {**TOKENS, "model": "sharded"}, 1e-6),
    "lightning": ((2, 3, 1), ONE_BY_ONE, 1e-9),
    "lightning from one rank": ((1, 2, 3), {**ONE_BY_ONE, "samples": 18}, 1e-9),
    "lightning with limits": (
        (3, 2, 1),
        {**ONE_BY_ONE, "samples": 60, "limit_train_batches": 0.8, "val_check_interval": 2},
        1e-9,
    ),
}
# transformers 4.48.0 has a bug that keeps the number of tokens from the loss.
NEWEST = ("transformers with a loss by token", "transformers with DistributedConfig")


def resized(folder, framework, sizes, **options):
    training = Training(folder, framework, **options)
    for ranks in sizes[:-1]:
        assert not training.round(ranks, steps=2)
    return training.run(sizes[-1])


def numbers_by_step(training):
    """A rank for which no sample is left repeats one, with no weight."""
    return {step: set(numbers) for step, numbers in samples_by_step(training.folder).items()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.newest] * (name in NEWEST)) for name in CASES]
)
def test_resizes_keep_the_samples_and_the_weights(tmp_path, name):
    (sizes, options, tolerance), framework = CASES[name], name.split()[0]
    undisturbed = Training(tmp_path / "undisturbed", framework, **options, **STEADY).run(sizes[0])
    training = resized(tmp_path / "resized", framework, sizes, **options, **STEADY)
    if name == "transformers from one rank":  # An epoch's last batch has two samples for three ranks.
        assert numbers_by_step(training) == numbers_by_step(undisturbed)
    else:
        assert samples_by_step(training.folder) == samples_by_step(undisturbed.folder)
    assert_same_within_rounding(training.folder, undisturbed.folder, tolerance)
    assert "other samples" not in "".join(training.said)
    if framework == "transformers":
        losses = [
            [line.get("loss") for line in result_of(each.folder)["logs"]] for each in (training, undisturbed)
        ]
        assert losses[0] == pytest.approx(losses[1], abs=2e-4)  # Older versions round what they log.


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_dropout_does_not_change_the_order_after_a_resize_and_a_kill_changes_nothing_more(
    tmp_path, framework
):
    options = {"samples": 12}
    undisturbed = Training(tmp_path / "undisturbed", framework, **options).run(1)
    grown = resized(tmp_path / "grown", framework, (1, 2), **options)
    assert samples_by_step(grown.folder) == samples_by_step(undisturbed.folder)
    killed = resized(tmp_path / "killed", framework, (1, 2, 2, 2), **options)
    assert_same(killed.folder, grown.folder)


@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_settings_that_the_script_derives_from_the_size_are_kept(tmp_path, framework):
    def derived(ranks):
        if framework == "lightning":
            return {"loader": {"batch_size": 6 // ranks}, "max_steps": 12 // ranks, "rate": 0.01 * ranks}
        sizes = {"per_device_train_batch_size": 6 // ranks, "per_device_eval_batch_size": 1}
        return sizes | {"max_steps": 12 // ranks, "warmup_steps": 6 // ranks, "learning_rate": 0.01 * ranks}

    options = STEADY | ({"val_check_interval": 1.0} if framework == "lightning" else {})
    undisturbed = Training(tmp_path / "undisturbed", framework, **options).run(2, **derived(2))
    training = Training(tmp_path / "resized", framework, **options)
    for ranks in (2, 3):
        assert not training.round(ranks, steps=2, **derived(ranks))
    training.run(3, **derived(3))
    assert samples_by_step(training.folder) == samples_by_step(undisturbed.folder)
    assert_same_within_rounding(training.folder, undisturbed.folder)
    assert "max_steps stays 6 through the resize, though the script now gives 4" in training.said[1]


def test_where_ranks_read_their_own_data_the_run_says_so_and_still_takes_all_its_steps(tmp_path):
    stream = resized(tmp_path / "stream", "lightning", (1, 2), data="stream", max_steps=6)
    assert "after a resize, steps would get other samples: the loader decides" in stream.said[0]
    assert "from here on, steps get other samples" in stream.said[1]
    assert [*samples_by_step(stream.folder)] == [*range(1, 7)]

    uneven = {"accelerator_config": {"even_batches": False}, "samples": 24, "eval_strategy": "no", **NO_SAVES}
    indexed = Training(tmp_path / "indexed", "transformers", **uneven)
    assert not indexed.round(2, steps=7)
    assert "steps get other samples" in indexed.run(1).said[1]
    assert [*samples_by_step(indexed.folder)] == [*range(1, 10)]
