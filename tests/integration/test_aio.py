"""AIO's gradient estimators and engineer lifecycle in a complete compile."""

import zlib

import dspy
import pytest
import torch

from dspy_l2i import AIOConfig, AIOOptimizer, Budget, InstructionEngineer
from dspy_l2i.aio.thompson import DirectionSampler
from dspy_l2i.errors import SetupError
from tests.support import fakes

REWARDED_NOUNS = ["texts", "entries"]


def compute_reward_probability(engineer):
    """Return the probability that `engineer` samples an instruction with one of `REWARDED_NOUNS`."""
    prompt = engineer.decoder.encode_chat([{"role": "user", "content": "Write an instruction for these examples."}])
    with torch.no_grad():
        pairs = [(prompt, engineer.decoder.encode(f"reverse {noun}")) for noun in REWARDED_NOUNS]
        return sum(logprobs.sum().exp().item() for logprobs in engineer.decoder.compute_logprobs(pairs))


def grade_instruction(prompt):
    """Reply with a score that differs between instructions, so that every round has a nonzero gradient."""
    instruction = prompt.rpartition("<text>")[0]
    return f"<answer>{0.5 + zlib.crc32(instruction.encode()) / 2**34 if 'reverse' in instruction else 0}</answer>"


def parse_grade(example, prediction):
    return float(prediction.answer) if prediction.answer[:1].isdigit() else 0.0


@pytest.mark.parametrize(
    "config",
    [
        AIOConfig(rounds=4, pairs=12, learning_rate=2e-2, likelihood_examples=0),
        AIOConfig.paper(
            rounds=3, pairs=60, arms=120, epsilon=1.0, exemplars=2, validation=2, tuning="probe", learning_rate=2e-2
        ),
    ],
    ids=["text", "eq4"],
)
def test_training_raises_a_known_reward_and_the_flipped_sign_lowers_it(tiny_model, config):
    """About half of the antithetic pairs differ in reward, so every gradient estimate has the correct sign."""
    lm = fakes.make_lm(lambda p: f"<answer>{'yes' if any(noun in p for noun in REWARDED_NOUNS) else 'no'}</answer>")
    probabilities = []
    for sign in (1, -1):
        optimizer = fakes.make_aio(tiny_model, lambda _, p, sign=sign: sign * (p.answer == "yes") + 0.0, config=config)
        initial_probability = compute_reward_probability(optimizer.engineer)
        with dspy.context(lm=lm):
            optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples())
        probabilities.append(compute_reward_probability(optimizer.engineer))
    assert probabilities[0] > initial_probability > probabilities[1]
    assert probabilities[0] > 1.3 * probabilities[1]


@pytest.mark.parametrize(
    ("config", "updates_weights"),
    [
        (AIOConfig(gradient="frozen"), False),
        (AIOConfig(gradient="mezo", epsilon=10), True),
        (AIOConfig(thompson="off"), True),
        (AIOConfig(tuning="probe"), True),
        (AIOConfig(tuning="full"), True),
    ],
)
def test_each_variant_improves_the_program_and_trains_unless_frozen(tiny_model, config, updates_weights):
    optimizer = fakes.make_aio(tiny_model, parse_grade, config=config, budget=Budget(calls=200))
    initial_fingerprint = optimizer.engineer.compute_fingerprint()
    with dspy.context(lm=fakes.make_lm(grade_instruction)):
        report = optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples()).l2i_report
    assert report.improved
    assert len({candidate.score for candidate in report.candidates if candidate.score}) > 1
    assert (optimizer.engineer.compute_fingerprint() != initial_fingerprint) == updates_weights


@pytest.mark.parametrize(("beta", "expected_arm_count"), [(1e-6, 0), (1e6, 12)])
def test_direction_sampler_resets_when_the_logits_move_beyond_beta(tiny_model, monkeypatch, beta, expected_arm_count):
    sizes, add_rewards = [0], DirectionSampler.add_rewards

    def add_and_record_size(sampler, *args):
        add_rewards(sampler, *args)
        sizes.append(len(sampler.arms))

    monkeypatch.setattr(DirectionSampler, "add_rewards", add_and_record_size)
    config = AIOConfig.paper(rounds=4, epsilon=1.0, beta=beta, exemplars=2, validation=2)
    with dspy.context(lm=fakes.make_lm(lambda prompt: f"<answer>{len(prompt)}</answer>")):
        optimizer = fakes.make_aio(
            tiny_model, lambda _, p: float(p.answer) if p.answer.isdigit() else 0.0, config=config
        )
        optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples())
    assert sizes[-1] == expected_arm_count


def test_repeated_compile_resets_an_engineer_given_by_path_but_not_an_instance(tiny_model):
    by_path = fakes.make_aio(tiny_model, parse_grade, budget=Budget(calls=100))
    by_instance = fakes.make_aio(InstructionEngineer(tiny_model), parse_grade, budget=Budget(calls=100))
    fingerprints = []
    with dspy.context(lm=fakes.make_lm(grade_instruction)):
        for optimizer in (by_path, by_path, by_instance, by_instance):
            optimizer.compile(fakes.make_program(), trainset=fakes.make_word_examples())
            fingerprints.append(optimizer.engineer.compute_fingerprint())
    assert fingerprints[0] == fingerprints[1] == fingerprints[2] != fingerprints[3]


def test_invalid_engineer_is_rejected_before_any_call(tmp_path):
    with (
        dspy.context(lm=(lm := fakes.make_lm(fakes.solve_task))),
        pytest.raises(SetupError, match="Can't load the model"),
    ):
        fakes.make_aio(str(tmp_path / "no" / "such" / "model")).compile(
            fakes.make_program(), trainset=fakes.make_word_examples()
        )
    with pytest.raises(SetupError, match="use AdaInOptimizer"):
        AIOOptimizer(engineer=lm)
    assert lm.engine.prompts == []
