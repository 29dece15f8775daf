from concurrent.futures import ThreadPoolExecutor

import torch

from solorl.models import pretrained
from solorl.models.settings import ModelSettings
from tests import tiny


def test_models_that_load_side_by_side_keep_their_tied_weights(tmp_path):
    settings = ModelSettings(name=tiny.save(tmp_path, tie_word_embeddings=True))
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: pretrained.load_model(settings, torch.float32), range(12)))
    assert all(model.lm_head.weight is model.get_input_embeddings().weight for model in models)
