import pytest
import torch

from orthotrain import ModelConfig
from orthotrain.training.evaluation import CPU_SAMPLE_PARAMETERS, samples_on_a_cpu


@pytest.mark.parametrize(
    ("shape", "parameters", "on_a_cpu"),
    [
        (ModelConfig(), CPU_SAMPLE_PARAMETERS, True),
        (ModelConfig(), CPU_SAMPLE_PARAMETERS + 1, False),
        (ModelConfig(block="mine.Block"), 100, False),
        (ModelConfig(_target_="mine.Model"), 100, False),
    ],
)
def test_only_a_small_model_of_ours_leaves_the_gpu_for_its_sample(shape, parameters, on_a_cpu):
    weights = {"first": torch.empty(parameters - 1, device="meta"), "last": torch.empty(1)}
    assert samples_on_a_cpu(shape, weights) == on_a_cpu
