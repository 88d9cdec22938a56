"""Heat spreads through a square plate with one hot edge, by a stencil that is written as plain NumPy loops.

    python examples/heat.py temperatures.npy --size 512 --steps 2000

`solve` knows nothing of vkfuse: it runs on whichever kind of array it is given. With a vkfuse array, its steps run in
blocks that share one plan, and each write goes straight into the plate's memory.
"""

import argparse

import numpy as np

import vkfuse as vf

# Above a quarter, the method is not stable.
RATE = 0.2


def solve(plate, steps):
    """Changes `plate`. Returns the temperature of its centre after each step."""
    middle, centre = len(plate) // 2, np.zeros_like(plate, shape=steps)
    for step in range(steps):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate[1:-1, 1:-1] += RATE * (around - 4 * plate[1:-1, 1:-1])
        plate[1:, 0] = plate[1:, 1]  # no heat leaves through the sides
        plate[1:, -1] = plate[1:, -2]
        centre[step] = plate[middle, middle]
    return centre


def main() -> None:
    parser = argparse.ArgumentParser(description="Let heat spread through a square plate.")
    parser.add_argument("result", help="the .npy file for the last temperatures")
    parser.add_argument("--size", type=int, default=512, help="points along a side")
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.size < 3 or arguments.steps < 1:
        parser.error("it takes a size of at least 3, and at least one step")

    start = np.zeros((arguments.size, arguments.size), np.float32)
    start[0] = 100
    plate = vf.asarray(start)
    centre = solve(plate, arguments.steps)
    vf.eval(plate, centre)
    np.save(arguments.result, plate.numpy())
    print(f"the centre is at {float(centre[-1]):.4g} after {arguments.steps} steps on {vf.stats()['provider']}")


if __name__ == "__main__":
    main()
