"""A loop of one's own, whose batch grows over the first half of the run. In a clone:

python examples/batch_warmup.py runs/warmup
"""

import sys

import orthotrain


def train(config, folder):
    session = orthotrain.Session(config)
    steps, full = config.trainer.steps, config.trainer.batch_size
    for step in range(session.steps_taken + 1, steps + 1):
        quarters = min(4, 1 + 6 * (step - 1) // steps)  # few sizes, since each is captured anew
        metrics = session.step(session.batch(step)[: max(1, full * quarters // 4)])
        if step % 50 == 0:
            print(f"step {step}: loss {metrics['train/loss']:.3f}")
    print(f"validation loss {session.validate():.3f}")
    session.save(folder)


if __name__ == "__main__":
    train(orthotrain.Config(), sys.argv[1])
