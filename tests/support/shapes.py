"""The shapes of the paper's models, measured without their weights."""

import torch
from transformers import AutoModelForCausalLM

from benchmarks.shapes import configuration
from sweeper.model.shape import measure_shape


def shape(name):
    with torch.device("meta"):
        return measure_shape(AutoModelForCausalLM.from_config(configuration(name)))


PANEL = {
    "tiiuae/falcon-7b": shape("Falcon-7B"),
    "huggyllama/llama-7b": shape("Llama-7B"),
    "tiiuae/falcon-40b": shape("Falcon-40B"),
}
