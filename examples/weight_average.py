"""An exponential average of the weights, which is what gets validated and saved. In a clone:

orthotrain train 'trainer.callbacks=[examples.weight_average.Average]'
"""

import torch

import orthotrain


class Average(orthotrain.Callback):
    decay = 0.9

    def on_start(self, run):
        self.means = {name: p.detach().clone() for name, p in run.model.named_parameters()}

    @torch.no_grad()
    def on_update(self, run):
        for name, p in run.model.named_parameters():
            self.means[name].lerp_(p, 1 - self.decay)

    def on_evaluate(self, run):  # the run puts the training weights back afterwards
        for name, p in run.model.named_parameters():
            p.copy_(self.means[name])

    def state_dict(self):
        return self.means

    def load_state_dict(self, state):
        self.means = state
