"""What the server's tests ask of it: through the SDK, and by plain HTTP where the SDK would not send it."""

import httpx
import numpy as np
import tinker

SEQUENCES = [(5, 6, 7, 8, 9), (5, 6, 20, 21)]
ADAM = tinker.AdamParams(learning_rate=1e-2, eps=1e-6)


def datum(tokens, weights=None):
    inputs = {"target_tokens": list(tokens[1:]), "weights": weights or [1.0] * (len(tokens) - 1)}
    return tinker.Datum(tinker.ModelInput.from_ints(list(tokens[:-1])), inputs)


def train_once(trainer):
    trainer.forward_backward([*map(datum, SEQUENCES)], "cross_entropy").result()
    trainer.optim_step(ADAM).result()
    return trainer


def outputs(trainer):
    rows = trainer.forward([*map(datum, SEQUENCES)], "cross_entropy").result().loss_fn_outputs
    return np.concatenate([row["logprobs"].to_numpy() for row in rows])


def folder_of(server, path):
    return server.state / path.removeprefix("tinker://").replace(":", "_")


class Raw(httpx.Client):
    def __init__(self, server):
        super().__init__(base_url=f"{server.url}/api/v1/", timeout=60)
        self.base_model = server.service.admission.name

    def ask(self, route, **body):
        return self.post(route, json=body)

    def result(self, reply):
        return self.ask("retrieve_future", request_id=reply.raise_for_status().json()["request_id"])

    def new_session(self):
        return self.ask("create_session").json()["session_id"]

    def create(self, session, number=0):
        lora = {"rank": 2}
        return self.ask(
            "create_model", session_id=session, model_seq_id=number, base_model=self.base_model, lora_config=lora
        )

    def new_model(self, session=None):
        return self.result(self.create(session or self.new_session())).json()["model_id"]

    def save(self, model, number, name):
        return self.ask("save_weights", model_id=model, seq_id=number, path=name)
