"""Align two images of different contrast by gradient ascent on their mutual information."""

import torch
from torch.nn import functional

import torchparzen as tp


def moved(image, motion):
    """The image turned by motion[0] radians and shifted by motion[1:] half-widths."""
    cosine, sine = motion[0].cos(), motion[0].sin()
    matrix = torch.stack([cosine, -sine, motion[1], sine, cosine, motion[2]]).view(1, 2, 3)
    grid = functional.affine_grid(matrix, list(image.shape), align_corners=False)
    return functional.grid_sample(image, grid, padding_mode="border", align_corners=False)


torch.manual_seed(0)
scene = functional.interpolate(torch.randn(1, 1, 6, 6), size=48, mode="bicubic")
truth = torch.tensor([0.15, 0.1, -0.08])
# No difference of pixels could match these two: the contrast is not even monotonic.
fixed = moved(scene, truth).mul(1.5).cos() + 0.05 * torch.randn(scene.shape)

motion = torch.zeros(3, requires_grad=True)
optimiser = torch.optim.Adam([motion], lr=0.01)
for _ in range(100):
    optimiser.zero_grad()
    (-tp.mutual_information(fixed.flatten(), moved(scene, motion).flatten())).backward()
    optimiser.step()

print(f"true motion  {truth}\nfound motion {motion.detach()}")
assert (motion - truth).abs().max() < 0.01
