"""An Adam update written with TOPI: one kernel, which takes its learning rate at each call.

Give a target, such as `opencl`, as the argument.
"""

import sys

import numpy as np
from tvm import te, topi

import roulade

WIDTH = 768


def main(target: str = "cpu") -> None:
    weight, gradient, mean, variance = (te.placeholder((WIDTH,)) for _ in range(4))
    rate = te.var("rate", "float32")
    next_mean = topi.add(topi.multiply(mean, 0.9), topi.multiply(gradient, 0.1))
    next_variance = variance * 0.999 + topi.power(gradient, 2.0) * 0.001
    update = next_mean / (topi.sqrt(next_variance) + 1e-6) + weight * 0.01
    outputs = [weight - update * rate, next_mean, next_variance]

    try:
        roulade.from_te([weight, gradient], outputs)
    except roulade.ModelError as error:
        print(error, end="\n\n")

    model = roulade.from_te([weight, gradient, mean, variance, rate], outputs)
    step = roulade.compile(model, target=target, tune=True)  # Ends once all schedules are tried.
    print(step.report)

    goal = np.linspace(-1, 1, WIDTH, dtype="float32")
    w, m, v = np.zeros((3, WIDTH), "float32")
    for t in range(300):
        w, m, v = step(w, w - goal, m, v, 0.05 * 0.98**t)
    print(f"after 300 steps the largest error is {np.abs(w - goal).max():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
