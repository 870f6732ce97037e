"""Training loops that end bit for bit as if nothing had disturbed them."""

from elaunch.training.loop import steps
from elaunch.training.sampler import ElasticSampler

__all__ = ["ElasticSampler", "steps"]
