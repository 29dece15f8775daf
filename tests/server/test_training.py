"""The training calls of the real SDK, against plain transformers and PEFT."""

import numpy as np
import peft
import pytest
import tinker
import torch
import transformers

from tests import tiny
from tests.server.client import ADAM, SEQUENCES, datum, folder_of, outputs, train_once


def test_training_equals_peft_with_torch_adamw(sdk, server, tiny_model):
    trainer = sdk.create_lora_training_client(tiny_model, rank=2).result()
    start = folder_of(server, trainer.save_state("start").result().path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    model = peft.PeftModel.from_pretrained(base, start, is_trainable=True)
    optimizer = torch.optim.AdamW(model.parameters(), ADAM.learning_rate, (0.9, 0.95), ADAM.eps, weight_decay=0)
    for _ in range(2):
        # Gradients add up over calls, and the step is sent without waiting for them.
        calls = [trainer.forward_backward([datum(tokens)], "cross_entropy") for tokens in SEQUENCES]
        trainer.optim_step(ADAM)
        losses = [-tiny.plain_logprobs(model, tokens[:1], tokens[1:]).sum() for tokens in SEQUENCES]
        assert [call.result().metrics["loss:sum"] for call in calls] == pytest.approx([x.item() for x in losses], 1e-4)
        sum(losses).backward()
        optimizer.step()
        optimizer.zero_grad()
    plain = torch.cat([tiny.plain_logprobs(model, tokens[:1], tokens[1:]) for tokens in SEQUENCES])
    assert outputs(trainer) == pytest.approx(plain.detach().numpy(), abs=1e-3)


def test_a_custom_loss_trains_as_the_built_in_one_does(sdk, tiny_model):
    built_in, custom = (sdk.create_lora_training_client(tiny_model, rank=2, seed=1).result() for _ in range(2))
    train_once(built_in)
    custom.forward_backward_custom([*map(datum, SEQUENCES)], lambda _, rows: (-torch.cat(rows).sum(), {})).result()
    custom.optim_step(ADAM).result()
    assert outputs(custom) == pytest.approx(outputs(built_in), abs=1e-5)


def test_clients_that_take_turns_train_as_they_would_alone(sdk, tiny_model):
    def create(rank, seed):
        return sdk.create_lora_training_client(tiny_model, rank=rank, seed=seed).result()

    starts = [(2, 0), (2, 1), (3, 0), (5, 0)]
    together = [create(*start) for start in starts]
    for trainer in together:
        trainer.forward_backward([*map(datum, SEQUENCES)], "cross_entropy").result()
    for trainer in together:
        trainer.optim_step(ADAM).result()
    for start, trainer in zip(starts, together, strict=True):
        assert (outputs(trainer) == outputs(train_once(create(*start)))).all()
    assert not np.allclose(outputs(together[0]), outputs(together[1]))


def test_a_batch_that_the_sdk_cuts_into_chunks_keeps_its_order(sdk, tiny_model):
    trainer = sdk.create_lora_training_client(tiny_model, rank=2).result()
    data = [datum(SEQUENCES[number % 3 == 0]) for number in range(1100)]
    rows = trainer.forward(data, "cross_entropy").result().loss_fn_outputs
    assert [len(row["logprobs"].data) for row in rows] == [each.model_input.length for each in data]


def test_a_state_comes_back_with_or_without_its_optimizer(sdk, tiny_model):
    trainer = train_once(sdk.create_lora_training_client(tiny_model, rank=2).result())
    path = trainer.save_state("one").result().path
    warm = sdk.create_training_client_from_state_with_optimizer(path).result()
    cold = sdk.create_training_client_from_state(path).result()
    assert (outputs(cold) == outputs(trainer)).all()
    expected = outputs(train_once(trainer))
    assert (outputs(train_once(warm)) == expected).all()
    assert not np.allclose(outputs(train_once(cold)), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("data", "loss", "config", "message"),
    [
        (datum(SEQUENCES[0]), "dro", None, "'dro' is not supported"),
        (datum(SEQUENCES[0]), "ppo", None, "must be target_tokens, logprobs, advantages"),
        (datum(SEQUENCES[0]), "cross_entropy", {"beta": 1.0}, "has no 'beta'"),
        (datum((5, 6, 7), weights=[1.0]), "cross_entropy", None, "1 values for 2 tokens"),
        (datum((5, 6, 9999)), "cross_entropy", None, "ids from 0 to"),
        (datum((-1, 6, 7)), "cross_entropy", None, "ids from 0 to"),
    ],
)
def test_a_bad_batch_gets_a_clear_400_and_the_model_goes_on(sdk, tiny_model, data, loss, config, message):
    trainer = sdk.create_lora_training_client(tiny_model, rank=2).result()
    before = outputs(trainer)
    with pytest.raises(tinker.BadRequestError, match=message):
        trainer.forward_backward([data], loss, config).result()
    trainer.optim_step(ADAM).result(timeout=60)
    assert (outputs(trainer) == before).all()


def test_only_the_served_model_can_be_loaded(sdk, tmp_path):
    other = tiny.save(tmp_path)
    for call in (sdk.create_lora_training_client(other), sdk.create_sampling_client(base_model=other)):
        with pytest.raises(tinker.BadRequestError, match="has only the model"):
            call.result()
