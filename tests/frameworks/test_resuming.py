"""What a resume does when the script, its data or the checkpoint are not what they were."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.frameworks.rounds import RoundFailed, Training, assert_same, result_of, samples_by_step

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

RELEASED = Path(__file__).with_name("fixtures")
EPOCHS = {"transformers": "num_train_epochs", "lightning": "max_epochs"}
RATE = {"transformers": "learning_rate", "lightning": "rate"}


@pytest.fixture(params=EPOCHS)
def framework(request):
    return request.param


def rate_of(training):
    return result_of(training.folder)["optimizer"]["param_groups"][0]["initial_lr"]


def test_the_callback_leaves_an_ordinary_training_as_it_is(tmp_path, framework):
    options = {"samples": 16, EPOCHS[framework]: 2}
    plain = Training(tmp_path / "plain", framework, callback=False, **options).run(2)
    assert_same(Training(tmp_path / "with", framework, **options).run(2).folder, plain.folder)


def test_a_checkpoint_of_the_first_release_resumes(tmp_path, framework):
    """Two ranks saved the fixture after step 3, with these options."""
    options = {"is_random": False, "samples": 16, EPOCHS[framework]: 3}
    undisturbed = Training(tmp_path / "undisturbed", framework, **options).run(2, stop_at=4)
    resumed = Training(tmp_path / "resumed", framework, **options)
    shutil.copytree(RELEASED / framework, resumed.folder / "stored")
    assert "step 3 was saved by an earlier release" in resumed.run(2, stop_at=4).said[0]
    assert samples_by_step(resumed.folder) == {4: samples_by_step(undisturbed.folder)[4]}
    moments = [result_of(each.folder)["optimizer"]["state"] for each in (resumed, undisturbed)]
    torch.testing.assert_close(*moments)
    assert not resumed.run(2, is_new_run=True).said[1]
    assert [*samples_by_step(resumed.folder)] == [4, 5, 6]


def test_the_frameworks_own_checkpoint_applies_while_the_job_has_none(tmp_path, framework):
    options = {"is_random": False, "samples": 48, EPOCHS[framework]: 1}
    first = Training(tmp_path / "first", framework, callback=False, **options)
    assert not first.round(2, steps=3)
    [saved] = (first.folder / "out").iterdir()
    second = Training(tmp_path / "second", framework, resume_from=str(saved), **options)
    assert not second.round(2, steps=2)
    wanted = samples_by_step(Training(tmp_path / "undisturbed", framework, **options).run(2).folder)
    assert samples_by_step(second.run(2).folder) == {step: wanted[step] for step in range(3, 7)}


def test_a_changed_learning_rate_and_more_epochs_take_effect(tmp_path, framework):
    training = Training(tmp_path, framework, samples=8).run(1, **{EPOCHS[framework]: 1})
    assert rate_of(training) == 0.03
    training.run(1, is_new_run=True, **{EPOCHS[framework]: 2, RATE[framework]: 0.01})
    assert "from 0.03 to 0.01" in training.said[1]
    assert rate_of(training) == 0.01 and [*samples_by_step(tmp_path)] == [1, 2, 3, 4]


def test_half_the_batch_with_twice_the_accumulation_goes_on_at_the_same_sample(tmp_path, framework):
    halved = {
        "transformers": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        "lightning": {"loader": {"batch_size": 1}, "accumulate_grad_batches": 4},
    }[framework]
    options = {"samples": 16, EPOCHS[framework]: 2}
    training = Training(tmp_path / "edited", framework, **options)
    assert not training.round(1, steps=2)
    assert "the batch size or the accumulation has changed" in training.run(1, **halved).said[1]
    undisturbed = Training(tmp_path / "undisturbed", framework, **options).run(1)
    assert samples_by_step(training.folder) == samples_by_step(undisturbed.folder)


def test_a_stop_that_needs_no_evaluation_holds_in_a_restart_and_not_in_a_new_run(tmp_path, framework):
    training = Training(tmp_path, framework, samples=16, stop_at=2).run(1).run(1)
    assert [*samples_by_step(tmp_path)] == [1, 2]
    assert len(samples_by_step(training.run(1, is_new_run=True).folder)) > 2


def test_data_that_have_changed_are_reported(tmp_path, framework):
    training = Training(tmp_path, framework, data="stream", samples=20, max_steps=5)
    assert not training.round(1, steps=2)
    assert not training.round(1, steps=1, samples=21)
    assert "not exact: the loader gave another batch" in training.said[1]
    assert "not exact: the data ended after" in training.run(1, samples=8).said[2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ignore_data_skip": True}, "ignore_data_skip makes it begin the epoch again"),
        (
            {"data": "stream", "dataloader_num_workers": 1, "dataloader_persistent_workers": True},
            "keep their generators",
        ),
    ],
)
def test_what_rules_out_exactness_is_said_before_the_first_step(tmp_path, options, reason):
    training = Training(tmp_path, "transformers", max_steps=4, **options)
    assert not training.round(1, steps=0)
    assert reason in training.said[0]


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    training = Training(tmp_path, "transformers", samples=8)
    assert not training.round(1, steps=1, is_random=False)
    with pytest.raises(
        RoundFailed, match=r"the checkpoint lacks 5 of the model's weights, such as between\.1"
    ):
        training.run(1)


def test_a_second_training_in_one_script_is_refused(lab):
    script = lab.script("""
        from tests.frameworks.trainings.with_lightning import train
        for _ in range(2):
            train(samples=8, max_epochs=1)
    """)
    assert "has trained once already" in lab.run("--checkpoint-dir=stored", script, status=1).stderr
